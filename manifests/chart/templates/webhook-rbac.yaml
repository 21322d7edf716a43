{{- /* Anyone who can reach the webhook may send it a request, so it writes nothing and reads one Secret. */}}
{{- if .Values.webhook.enabled }}
{{- $name := "egress-proxy-webhook" }}
{{- $namespace := .Values.controller.namespace }}
{{- $account := list $namespace $name -}}
apiVersion: v1
kind: ServiceAccount
{{ include "egress-proxy.metadata" (list . $name $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "egress-proxy.metadata" (list . $name) }}
rules:
  - apiGroups: [""]
    resources: [services, namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-proxy-remote-ca]
    verbs: [list, watch]
  # To learn its private paths.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [egress-proxy]
    verbs: [list, watch]
---
{{ include "egress-proxy.binding" (list . "ClusterRole" $name "" $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "egress-proxy.metadata" (list . $name $namespace) }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "egress-proxy.webhookSecret" . | quote }}]
    verbs: [list, watch]
---
{{ include "egress-proxy.binding" (list . "Role" $name $namespace $account) }}
{{- end }}
