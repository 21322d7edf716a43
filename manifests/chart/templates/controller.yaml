{{- $controller := .Values.controller -}}
apiVersion: apps/v1
kind: Deployment
{{ include "egress-proxy.metadata" (list . "egress-proxy-controller" $controller.namespace) }}
    app.kubernetes.io/component: controller
spec:
  replicas: {{ int $controller.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "egress-proxy.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "egress-proxy.podLabels" (list . "controller") | nindent 8 }}
      {{- with $controller.podAnnotations }}
      annotations: {{- include "egress-proxy.strings" . | indent 8 }}
      {{- end }}
    spec:
      serviceAccountName: egress-proxy-controller
      {{- include "egress-proxy.pod" (list . "controller") | nindent 6 }}
      {{- include "egress-proxy.offRampNodes" . | nindent 6 }}
      volumes:
        - name: config
          configMap: {name: egress-proxy-policy}
      containers:
        - {{ include "egress-proxy.container" (list . "controller") | indent 10 | trim }}
          args:
            - controller
            - --admin=:9901
            {{- if .Values.webhook.enabled }}
            - --external-webhook
            - --private-paths
            {{- end }}
            {{- if include "egress-proxy.makesWebhookSecret" . }}
            - --webhook-secret={{ include "egress-proxy.webhookSecret" . }}
            {{- end }}
            {{- if .Values.ca.existingSecret }}
            - --supplied-ca
            {{- end }}
            {{- with (.Values.intercept | default dict).hosts }}
            - {{ print "--intercept-hosts=" (join "," .) | quote }}
            {{- end }}
            {{- with .Values.trust.namespaceSelector }}
            - {{ print "--trust-selector=" . | quote }}
            {{- end }}
            {{- with .Values.dns }}
            {{- if .enabled }}
            - --dns-configmap={{ .namespace }}/{{ .configMap }}
            - --dns-key={{ .key }}
            {{- end }}
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: EGRESS_PROXY_NAMESPACE, value: {{ quote $controller.namespace }}}
            - {name: EGRESS_PROXY_CA_SECRET, value: {{ include "egress-proxy.caSecret" . | quote }}}
            {{- include "egress-proxy.env" (list . "controller") | nindent 12 }}
          ports:
            - {name: admin, containerPort: 9901}
{{- if $controller.disruptionBudget }}
---
{{ include "egress-proxy.budget" (list . "egress-proxy-controller" $controller.namespace "controller") }}
{{- end }}
