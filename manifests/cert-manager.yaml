# A CA from cert-manager, for the chart's ca.existingSecret=our-ca. It needs the NameConstraints feature.
#
# Pods trust this root for whatever it signs, so it is shared with nothing else. By default a root lasts 90 days
# and each renewal changes its key, which no running client would trust. This one lasts twenty years and keeps its
# key, in cert-manager's namespace and away from the controller.
#
# cert-manager owns the Secret, so renew it there and not with `ca renew` or `ca rotate`.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: egress-self-signed, namespace: cert-manager}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: egress-root, namespace: cert-manager}
spec:
  secretName: egress-root
  issuerRef: {kind: Issuer, name: egress-self-signed}
  commonName: egress-proxy root
  isCA: true
  duration: 175200h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  usages: [cert sign, digital signature]
---
apiVersion: cert-manager.io/v1
kind: ClusterIssuer
metadata: {name: egress-root}
spec: {ca: {secretName: egress-root}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: our-ca, namespace: egress-control}
spec:
  secretName: our-ca
  issuerRef: {kind: ClusterIssuer, name: egress-root}
  commonName: egress-proxy intermediate
  isCA: true
  duration: 43800h   # 5 years: less than the root still has when it is renewed
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  usages: [cert sign, digital signature, server auth]
  nameConstraints:
    critical: true
    permitted:
      dnsDomains: [svc, svc.cluster.local]
    excluded:
      dnsDomains: [kubernetes.default.svc, kubernetes.default.svc.cluster.local,
                   kube-system.svc, kube-system.svc.cluster.local]
      ipRanges: [0.0.0.0/0, "::/0"]
