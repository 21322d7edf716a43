{{- /*
In a render, which sees no cluster, the policy must outlive any number of `kubectl delete -f`. A finalizer holds it,
and it goes on being enforced. kubectl does not wait for it, since the Namespace was an error. Helm, Argo CD and Flux
would wait, so a release has no finalizer, and the other two are told to leave it.
*/}}
{{- define "egress-proxy.keepCaMetadata" -}}
{{ include "egress-proxy.metadata" (list . "egress-proxy-keep-ca") }}
  {{- if not (lookup "v1" "Namespace" "" "kube-system") }}
  finalizers: [egress-proxy.internal/keep-ca]
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
  {{- end }}
{{- end }}

{{- /* Helm refuses to adopt somebody else's Namespace, but adopts the one that an uninstall kept. */}}
{{- $found := lookup "v1" "Namespace" "" .Values.controller.namespace }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- $ours := and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if and .Values.controller.createNamespace (or (not $found) $ours) }}
apiVersion: v1
kind: Namespace
{{ include "egress-proxy.metadata" (list . (quote .Values.controller.namespace)) }}
    {{- /* No lower level admits a pod on its node's network. */}}
    pod-security.kubernetes.io/enforce: {{ if and .Values.webhook.enabled .Values.webhook.hostNetwork }}privileged{{ else }}restricted{{ end }}
  annotations:
    # The CA's Secret lives here, and every pod in the cluster trusts its root.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
{{- /* `kubectl delete -f` reads no annotation, so a policy refuses it the Namespace. */}}
{{- $metadata := include "egress-proxy.keepCaMetadata" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ $metadata }}
spec:
  policyName: egress-proxy-keep-ca
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces]
        resourceNames: [{{ quote .Values.controller.namespace }}]
        operations: [DELETE]
  validations:
    - expression: "false"
      reason: Forbidden
      message: >-
        this namespace holds the CA that pods trust, and was kept.
        To destroy the CA, first delete the ValidatingAdmissionPolicyBinding egress-proxy-keep-ca, and any finalizer on it
{{- end }}
