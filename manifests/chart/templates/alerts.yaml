{{- /* Some Prometheus servers show a rule only the series of its own namespace, so each namespace gets its own. */}}
{{- if .Values.alerts.enabled }}
{{- $control := .Values.controller.namespace }}
{{- range $name, $namespace := dict "egress-proxy" .Release.Namespace "egress-proxy-controller" $control }}
{{- /* Both get the rule for sources. Where each sees every series, this keeps it from firing twice. */}}
{{- $own := printf "egress_proxy_source_up{namespace%s%q}" (eq $namespace $control | ternary "=" "!=") $control }}
{{- $file := $.Files.Get "alerts.yaml" | replace "egress_proxy_source_up" $own | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "egress-proxy.metadata" (list $ $name $namespace) }}
    {{- include "egress-proxy.strings" $.Values.alerts.labels | indent 4 }}
spec:
  groups:
    {{- range $file.groups }}
    {{- if has .name (list $name "egress-proxy-sources") }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
    {{- /* Only the monitor's job tells one kind of pod from another, so the plain file lacks these. */}}
    {{- if and (ne $namespace $control) $.Values.extraRamps $.Values.serviceMonitor.enabled }}
    - name: egress-proxy-ramps
      rules:
        {{- range include "egress-proxy.ramps" $ | fromJsonArray }}
        - alert: EgressProxyRampDown
          expr: absent(up{job="egress-proxy-{{ replace "/" "-" .component }}-metrics"} == 1)
          for: 2m
          labels: {severity: critical}
          annotations: {summary: "No pod of the ramp {{ .name | default "default" }} is being scraped."}
        {{- end }}
    {{- end }}
    {{- if and (eq $namespace $control) $.Values.webhook.enabled $.Values.serviceMonitor.enabled }}
    - name: egress-proxy-webhook
      rules:
        - alert: EgressProxyWebhookDown
          expr: absent(up{job="egress-proxy-webhook-metrics"} == 1)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "No webhook is being scraped. Without one, labelled Pods are refused."}
    {{- end }}
{{- end }}
{{- end }}
