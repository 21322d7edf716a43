{{- $accounts := list .Release.Namespace }}
{{- range include "egress-proxy.ramps" . | fromJsonArray }}
{{- $accounts = append $accounts .object }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "egress-proxy.metadata" (list $ .object $.Release.Namespace) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "egress-proxy.metadata" (list . "egress-proxy") }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  # To know who is calling, and how many ramps share a rate limit. `explain`, run in a ramp's pod, gets one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-proxy-remote-ca]
    verbs: [list, watch]
  # An admission policy keeps these to our signer.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get]
  # To ask whether a caller may read the metrics, which name every tenant.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
{{ include "egress-proxy.binding" (list . "ClusterRole" "egress-proxy" "" $accounts) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "egress-proxy.metadata" (list . "egress-proxy" .Release.Namespace) }}
rules:
  # To see a rotation, and replace its leaves.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-proxy-ca]
    verbs: [list, watch]
---
{{ include "egress-proxy.binding" (list . "Role" "egress-proxy" .Release.Namespace $accounts) }}
