{{- if .Values.serviceMonitor.enabled }}
{{- /* Services of their own, since every port of the ramp's Service is one that aliases may use. */}}
{{- $components := dict "controller" .Values.controller.namespace }}
{{- range include "egress-proxy.ramps" . | fromJsonArray }}{{ $_ := set $components .component $.Release.Namespace }}{{ end }}
{{- if .Values.clusterAPI.enabled }}{{ $_ := set $components "cluster-api" .Values.controller.namespace }}{{ end }}
{{- if .Values.webhook.enabled }}{{ $_ := set $components "webhook" .Values.controller.namespace }}{{ end }}
{{- range $component, $namespace := $components }}
---
apiVersion: v1
kind: Service
{{ include "egress-proxy.metadata" (list $ (printf "egress-proxy-%s-metrics" (replace "/" "-" $component)) $namespace) }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "egress-proxy.selector" $component | nindent 4 }}
  ports: [{name: admin, port: 9901, targetPort: admin}]
{{- end }}
{{- /* One in each namespace, since some Prometheus servers keep a monitor to its own. */}}
{{- range $name, $namespace := dict "egress-proxy" .Release.Namespace "egress-proxy-controller" .Values.controller.namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "egress-proxy.metadata" (list $ $name $namespace) }}
    {{- include "egress-proxy.strings" $.Values.serviceMonitor.labels | indent 4 }}
spec:
  selector:
    matchLabels: {{- include "egress-proxy.selector" "metrics" | nindent 6 }}
  endpoints:
    - port: admin
      {{- with $.Values.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
{{- end }}
