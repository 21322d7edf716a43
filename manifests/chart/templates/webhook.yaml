{{- if .Values.webhook.enabled }}
{{- $webhook := .Values.webhook }}
{{- $controller := .Values.controller }}
{{- $name := "egress-proxy-webhook" }}
{{- $metadata := include "egress-proxy.metadata" (list . $name $controller.namespace) }}
{{- $admin := int $webhook.adminPort }}
{{- /* The shared templates look values up by component. It is placed as the controller is. */}}
{{- $own := merge (deepCopy $webhook) (pick $controller "nodeSelector" "tolerations" "priorityClassName" "podAnnotations" "podLabels") }}
{{- $_ := set $own "resources" ($webhook.resources | default $controller.resources) }}
{{- $it := list (dict "Values" (set (deepCopy .Values) "webhook" $own) "Release" .Release "Chart" .Chart) "webhook" -}}
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector: {{- include "egress-proxy.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: {{ int $webhook.port }}}
    # The same port by its name, so that an upgrade sends nothing here to a pod with no private paths.
    - {name: private, port: 8443, targetPort: admission}
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
    app.kubernetes.io/component: webhook
spec:
  replicas: {{ int $webhook.replicas }}
  strategy:
    type: RollingUpdate
    {{- /* On a node's network, a new pod may have nowhere to go until an old one frees its ports. */}}
    rollingUpdate: {maxUnavailable: {{ if $webhook.hostNetwork }}1{{ else }}0{{ end }}, maxSurge: 1}
  selector:
    matchLabels: {{- include "egress-proxy.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "egress-proxy.podLabels" $it | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations: {{- include "egress-proxy.strings" . | indent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- if $webhook.hostNetwork }}
      hostNetwork: true
      # It reads the cluster's domain from resolv.conf.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "egress-proxy.pod" $it | nindent 6 }}
      {{- include "egress-proxy.offRampNodes" . | nindent 6 }}
      volumes:
        - name: config
          configMap: {name: egress-proxy-policy}
      containers:
        - {{ include "egress-proxy.container" $it | indent 10 | trim }}
          args:
            - webhook
            - --listen=:{{ int $webhook.port }}
            - --admin=:{{ $admin }}
            - --cert-secret={{ include "egress-proxy.webhookSecret" . }}
            {{- if $webhook.refuseBadAliases }}
            - --refuse-bad-aliases
            {{- end }}
            {{- with .Values.trust.namespaceSelector }}
            - {{ print "--trust-selector=" . | quote }}
            {{- end }}
          env:
            - {name: EGRESS_PROXY_NAMESPACE, value: {{ quote $controller.namespace }}}
            {{- include "egress-proxy.env" $it | nindent 12 }}
          ports:
            - {name: admin, containerPort: {{ $admin }}}
            - {name: admission, containerPort: {{ int $webhook.port }}}
{{- if $controller.disruptionBudget }}
---
{{ include "egress-proxy.budget" (list . $name $controller.namespace "webhook") }}
{{- end }}
{{- end }}
