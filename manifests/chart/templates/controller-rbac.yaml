{{- /* RBAC cannot limit `create` to a name, or a write to a field. admission.yaml does both. */}}
{{- $name := "egress-proxy-controller" }}
{{- $namespace := .Values.controller.namespace }}
{{- $account := list $namespace $name }}
{{- $webhook := include "egress-proxy.makesWebhookSecret" . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "egress-proxy.metadata" (list . $name $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "egress-proxy.metadata" (list . $name) }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-proxy-ca]
    verbs: [list, watch, update, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [egress-proxy-remote-ca]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [egress-proxy.internal/aliases]
    verbs: [approve, sign]
  # To tell that the ramp was not granted a Secret, while no ramp answers.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if .Values.webhook.enabled }}
  # To write the webhook's private paths{{ if $webhook }}, and the root of its certificate{{ end }}.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations{{ if $webhook }}, validatingwebhookconfigurations{{ end }}]
    resourceNames: [egress-proxy]
    verbs: [list, watch, patch]
  {{- end }}
---
{{ include "egress-proxy.binding" (list . "ClusterRole" $name "" $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "egress-proxy.metadata" (list . $name $namespace) }}
rules:
  # `ca rotate` and `ca renew`, run in a controller's pod, get and update it.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "egress-proxy.caSecret" . | quote }}]
    verbs: [get, list, watch, update]
  # The roots of intercepted hosts. It needs this with none listed too, to withdraw the last.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [egress-proxy-real-names]
    verbs: [get, list, watch, update]
  {{- if $webhook }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "egress-proxy.webhookSecret" . }}]
    verbs: [list, watch, update]
  {{- end }}
  {{- if or $webhook (not .Values.ca.existingSecret) (.Values.intercept | default dict).hosts }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  {{- end }}
---
{{ include "egress-proxy.binding" (list . "Role" $name $namespace $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "egress-proxy.metadata" (list . "egress-proxy-find-ramps" .Release.Namespace) }}
rules:
  # To ask a ready ramp whether it can use an alias's Secrets.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
{{ include "egress-proxy.binding" (list . "Role" "egress-proxy-find-ramps" .Release.Namespace $account) }}
{{- if .Values.dns.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "egress-proxy.metadata" (list . "egress-proxy-dns" .Values.dns.namespace) }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote .Values.dns.configMap }}]
    verbs: [list, watch, patch]
---
{{ include "egress-proxy.binding" (list . "Role" "egress-proxy-dns" .Values.dns.namespace $account) }}
{{- end }}
