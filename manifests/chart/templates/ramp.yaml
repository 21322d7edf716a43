{{- $connect := include "egress-proxy.connectPort" . }}
{{- $drainDelay := 5 }}
{{- range $each := include "egress-proxy.ramps" . | fromJsonArray }}
{{- $ramp := $each.values }}
{{- /* The shared templates look values up by component. */}}
{{- with dict "Values" (set (deepCopy $.Values) $each.component $ramp) "Release" $.Release "Chart" $.Chart }}
{{- $metadata := include "egress-proxy.metadata" (list . $each.object .Release.Namespace) }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  {{- with $ramp.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector: {{- include "egress-proxy.selector" $each.component | nindent 4 }}
  ports:
    {{- range .Values.ports }}
    - {name: tcp-{{ int . }}, port: {{ int . }}, targetPort: tcp-{{ int . }}}
    {{- end }}
    {{- with $connect }}
    # The controller finds this port by its name.
    - {name: connect, port: {{ . }}, targetPort: connect}
    {{- end }}
---
apiVersion: apps/v1
kind: {{ $ramp.kind }}
{{ $metadata }}
    app.kubernetes.io/component: ramp
spec:
  {{- if and (eq $ramp.kind "Deployment") (not $ramp.autoscaling.enabled) }}
  replicas: {{ int $ramp.replicas }}
  {{- end }}
  {{ eq $ramp.kind "Deployment" | ternary "strategy" "updateStrategy" }}:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "egress-proxy.selector" $each.component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "egress-proxy.podLabels" (list . $each.component) | nindent 8 }}
      annotations:
        # These roots are read once. The policy is reloaded, so it has no checksum.
        checksum/upstream-ca: {{ .Values.upstreamCA | default "" | sha256sum | quote }}
        {{- include "egress-proxy.strings" $ramp.podAnnotations | indent 8 }}
    spec:
      serviceAccountName: {{ $each.object }}
      terminationGracePeriodSeconds: {{ add $drainDelay (int $ramp.drainTimeout) 5 }}
      {{- include "egress-proxy.pod" (list . $each.component) | nindent 6 }}
      {{- with $ramp.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
        - name: config
          configMap: {name: egress-proxy-policy}
        {{- if .Values.upstreamCA }}
        - name: upstream-ca
          configMap: {name: egress-proxy-upstream-ca}
        {{- end }}
      containers:
        - {{ include "egress-proxy.container" (list . $each.component) | indent 10 | trim }}
            {{- if .Values.upstreamCA }}
            - {name: upstream-ca, mountPath: /etc/egress-proxy-upstream, readOnly: true}
            {{- end }}
          args:
            - serve
            - --admin=:9901
            - --workers={{ $ramp.workers | default 1 }}
            {{- range .Values.ports }}
            - --listen=:{{ include "egress-proxy.containerPort" . }}={{ int . }}
            {{- end }}
            # Nodes go on sending connections to a stopping pod until they hear of it.
            - --drain-delay={{ $drainDelay }}s
            - --drain-timeout={{ int $ramp.drainTimeout }}s
            {{- range $ramp.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # For `explain`, which must know the ports that no alias may lead back to.
            - name: EGRESS_PROXY_LISTEN
              value: "{{ range .Values.ports }}:{{ include "egress-proxy.containerPort" . }}={{ int . }} {{ end }}"
            {{- with $each.name }}
            - {name: EGRESS_PROXY_RAMP_NAME, value: {{ quote . }}}
            {{- end }}
            {{- with $connect }}
            - {name: EGRESS_PROXY_CONNECT_LISTEN, value: ":{{ . }}"}
            {{- end }}
            {{- if .Values.upstreamCA }}
            - {name: EGRESS_PROXY_UPSTREAM_CA, value: /etc/egress-proxy-upstream/ca.crt}
            {{- end }}
            {{- with .Values.upstreamProxy }}
            {{- with .url }}
            - {name: EGRESS_PROXY_UPSTREAM_PROXY, value: {{ quote . }}}
            {{- end }}
            {{- if .passwordSecret.name }}
            # The kubelet reads it, so the ramp needs no right to the Secret.
            - name: EGRESS_PROXY_UPSTREAM_PROXY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote .passwordSecret.name }}, key: {{ quote .passwordSecret.key }}}
            {{- end }}
            {{- with .noProxy }}
            - {name: EGRESS_PROXY_NO_PROXY, value: {{ join "," . | quote }}}
            {{- end }}
            {{- end }}
            {{- include "egress-proxy.env" (list . $each.component) | nindent 12 }}
          ports:
            - {name: admin, containerPort: 9901}
            {{- with $connect }}
            - {name: connect, containerPort: {{ . }}}
            {{- end }}
            {{- range .Values.ports }}
            - {name: tcp-{{ int . }}, containerPort: {{ include "egress-proxy.containerPort" . }}}
            {{- end }}
{{- /* A drain leaves a DaemonSet's pods alone, so it needs no budget. */}}
{{- if and $ramp.disruptionBudget (eq $ramp.kind "Deployment") }}
---
{{ include "egress-proxy.budget" (list . $each.object .Release.Namespace $each.component) }}
{{- end }}
{{- if $ramp.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ $metadata }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $each.object }}}
  minReplicas: {{ int $ramp.autoscaling.minReplicas }}
  maxReplicas: {{ int $ramp.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: {{ int $ramp.autoscaling.targetCPUUtilizationPercentage }}
{{- end }}
{{- end }}
{{- end }}
