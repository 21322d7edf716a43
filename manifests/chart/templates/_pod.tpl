{{/* What the chart's pods have in common. */}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "egress-proxy.podLabels" -}}
{{- $own := include "egress-proxy.selector" (last .) | fromYaml }}
{{- $extra := (index (first .).Values (last .)).podLabels | default dict }}
{{- include "egress-proxy.strings" (merge $own $extra) | trim }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "egress-proxy.pod" -}}
{{- $root := first . }}
{{- $values := index $root.Values (last .) -}}
# Service links would put EGRESS_PROXY_* variables, which are how flags are set, in the environment.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
nodeSelector:
  {{- $linux := dict "kubernetes.io/os" "linux" }}
  {{- include "egress-proxy.strings" (merge $linux ($values.nodeSelector | default dict)) | trim | nindent 2 }}
{{- with $values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    # Pods that a rolling update is about to remove do not count.
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- include "egress-proxy.selector" (last $) | nindent 8 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "egress-proxy.container" -}}
{{- $root := first . }}
{{- $values := index $root.Values (last .) -}}
name: {{ last . | splitList "/" | first }}
image: {{ include "egress-proxy.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- with $values.resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /livez, port: admin}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 3
  timeoutSeconds: 5
# Slow to judge, because a busy pod answers late and a restart ends its connections.
livenessProbe:
  httpGet: {path: /livez, port: admin}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- if ne (last .) "cluster-api" }}
volumeMounts:
  # The whole folder: the kubelet never updates a subPath.
  - {name: config, mountPath: /etc/egress-proxy, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). Variables, not flags, so that a command run by `kubectl exec` has them too. */}}
{{- define "egress-proxy.env" -}}
{{- $root := first . -}}
{{ if ne (last .) "cluster-api" -}}
- {name: EGRESS_PROXY_POLICY, value: /etc/egress-proxy/policy.yaml}
{{ end -}}
- {name: EGRESS_PROXY_RAMP_NAMESPACE, value: {{ quote $root.Release.Namespace }}}
{{- with include "egress-proxy.domains" $root }}
- {name: EGRESS_PROXY_CLUSTER_DOMAIN, value: {{ quote . }}}
{{- end }}
{{- with (index $root.Values (last .)).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* For pods whose rights a ramp node must not get. */}}
{{- define "egress-proxy.offRampNodes" -}}
{{- /* A node that lacks one of a ramp's labels is not that ramp's. Each term picks one label of every ramp. */}}
{{- $terms := list list }}
{{- $seen := list dict }}
{{- range include "egress-proxy.ramps" . | fromJsonArray }}
{{- $labels := include "egress-proxy.strings" .values.nodeSelector | fromYaml }}
{{- if not (has $labels $seen) }}
{{- $seen = append $seen $labels }}
{{- $longer := list }}
{{- range $term := $terms }}
{{- range $key, $value := $labels }}
{{- $longer = append $longer (append $term (printf "{key: %q, operator: NotIn, values: [%q]}" $key $value)) }}
{{- end }}
{{- end }}
{{- $terms = $longer }}
{{- end }}
{{- end }}
{{- if and .Values.controller.avoidRampNodes (first $terms) -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      # Any one term is enough: a node that lacks one of the labels is no ramp node.
      nodeSelectorTerms:
        {{- range $terms }}
        - matchExpressions: [{{ join ", " . }}]
        {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ NAME NAMESPACE COMPONENT). */}}
{{- define "egress-proxy.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "egress-proxy.metadata" (initial .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "egress-proxy.selector" (last .) | nindent 6 }}
{{- end }}
