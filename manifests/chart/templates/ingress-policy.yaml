{{- /* A rule with an empty `from` admits everyone, so the metrics get none without metricsFrom. */}}
{{- $policy := .Values.ingressPolicy }}
{{- if $policy.enabled }}
{{- $control := .Values.controller.namespace }}
{{- range include "egress-proxy.ramps" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "egress-proxy.metadata" (list $ .object $.Release.Namespace) }}
spec:
  podSelector:
    matchLabels: {{- include "egress-proxy.selector" .component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The ramp judges these callers itself.
    - ports:
        {{- range $.Values.ports }}
        - port: {{ include "egress-proxy.containerPort" . }}
        {{- end }}
        {{- with include "egress-proxy.connectPort" $ }}
        - port: {{ . }}
        {{- end }}
    - ports: [{port: 9901}]
      from:
        # It asks whether the ramp can use an alias's Secrets.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $control }}}
          podSelector:
            matchLabels: {{- include "egress-proxy.selector" "controller" | nindent 14 }}
        {{- with $policy.metricsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "egress-proxy.metadata" (list . "egress-proxy-controller" $control) }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: egress-proxy}
  policyTypes: [Ingress]
  ingress:
    {{- with $policy.metricsFrom }}
    - ports:
        {{- range list 9901 (int $.Values.webhook.adminPort) | uniq }}
        - port: {{ . }}
        {{- end }}
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if .Values.webhook.enabled }}
    - ports: [{port: {{ int .Values.webhook.port }}}]
      {{- with $policy.webhookFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
