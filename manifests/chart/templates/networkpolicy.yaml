{{- $policy := .Values.networkPolicy }}
{{- range $policy.enabled | default false | ternary $policy.namespaces list }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "egress-proxy.metadata" (list $ "egress-proxy-only" .) }}
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    {{- if $policy.allowClusterPods }}
    - to:
        - namespaceSelector: {}
    {{- else }}
    {{- /* An import is served by its exporter's ramp, and a move takes two. Each ramp refuses what is not its own. */}}
    - to:
        {{- range include "egress-proxy.ramps" $ | fromJsonArray }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels: {{- include "egress-proxy.selector" .component | nindent 14 }}
        {{- end }}
      ports:
        {{- range $.Values.ports }}
        - port: {{ include "egress-proxy.containerPort" . }}
        {{- end }}
        {{- with include "egress-proxy.connectPort" $ }}
        - port: {{ . }}
        {{- end }}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Values.dns.namespace }}}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
    {{- with $policy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
