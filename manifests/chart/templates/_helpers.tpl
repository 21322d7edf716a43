{{/* Names do not follow the release's: the signer and the trust ConfigMap allow one release in a cluster. */}}

{{- define "egress-proxy.labels" -}}
app.kubernetes.io/name: egress-proxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ KIND NAME NAMESPACE ACCOUNTS): binds that role to the ServiceAccounts (list NAMESPACE NAME...). */}}
{{- define "egress-proxy.binding" -}}
{{- $kind := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "egress-proxy.metadata" (list (first .) (index . 2) (index . 3) | compact) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 2 }}}
subjects:
  {{- range last . | rest }}
  - {kind: ServiceAccount, namespace: {{ last $ | first | quote }}, name: {{ . }}}
  {{- end }}
{{- end }}

{{/* Takes a component, such as "ramp", or "ramp/NAME" for one of extraRamps. */}}
{{- define "egress-proxy.selector" -}}
app.kubernetes.io/name: {{ splitList "/" . | rest | concat (list "egress-proxy") | join "-" }}
app.kubernetes.io/component: {{ splitList "/" . | first }}
{{- end }}

{{/*
Every ramp, as JSON, the default one first. `object` names its Service, account and workload. An extra one's value
replaces the default one's whole, or it would match the same nodes and gateways. Only two maps of settings are merged.
*/}}
{{- define "egress-proxy.ramps" -}}
{{- $ramps := list (dict "name" "" "component" "ramp" "object" "egress-proxy" "path" "ramp" "values" .Values.ramp) }}
{{- range $name, $own := .Values.extraRamps }}
{{- $values := omit (deepCopy $.Values.ramp) "clusterIP" }}
{{- range $key, $value := $own }}
{{- $merged := has $key (list "autoscaling" "resources") }}
{{- if $merged }}{{ $value = mergeOverwrite (get $values $key | default dict) $value }}{{ end }}
{{- $_ := set $values $key $value }}
{{- end }}
{{- $names := dict "name" $name "component" (print "ramp/" $name) "object" (print "egress-proxy-" $name) "path" (print "extraRamps." $name) }}
{{- $ramps = append $ramps (set $names "values" $values) }}
{{- end }}
{{- toJson $ramps }}
{{- end }}

{{/* Takes (list $ NAME NAMESPACE), with no namespace for a cluster-wide object. */}}
{{- define "egress-proxy.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- range slice . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "egress-proxy.labels" (first .) | nindent 4 }}
{{- end }}

{{/* A map with its values as text, since `--set key=true` gives a boolean. */}}
{{- define "egress-proxy.strings" -}}
{{- range $key, $value := . }}
{{ quote $key }}: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}
{{- end }}
{{- end }}

{{- define "egress-proxy.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/* A process that is not root cannot listen below 1024 on every runtime. */}}
{{- define "egress-proxy.containerPort" -}}
{{ lt (int .) 1024 | ternary 20000 0 | add (int .) }}
{{- end }}

{{/* Empty if there is none. */}}
{{- define "egress-proxy.connectPort" -}}
{{ if .Values.connect.enabled }}{{ int .Values.connect.port }}{{ end }}
{{- end }}

{{- define "egress-proxy.caSecret" -}}
{{ .Values.ca.existingSecret | default "egress-proxy-ca" }}
{{- end }}

{{- define "egress-proxy.webhookSecret" -}}
{{ .Values.webhook.existingSecret | default "egress-proxy-webhook-tls" }}
{{- end }}

{{/* Empty unless the controller makes the webhook's certificate. */}}
{{- define "egress-proxy.makesWebhookSecret" -}}
{{ if and .Values.webhook.enabled (not .Values.webhook.existingSecret) }}true{{ end }}
{{- end }}

{{/* The domains that the values name, with spaces between. */}}
{{- define "egress-proxy.domains" -}}
{{ .Values.clusterDomain | join " " | lower }}
{{- end }}

{{/* The domain in CoreDNS's Corefile, if there is one to read. */}}
{{- define "egress-proxy.detectedDomain" -}}
{{- $corefile := lookup "v1" "ConfigMap" "kube-system" "coredns" | dig "data" "Corefile" "" }}
{{- $zones := list }}
{{- $line := regexFind `(?m)^[ \t]*kubernetes[ \t][^{#\n]*` $corefile | trim | trimPrefix "kubernetes" }}
{{- range regexFindAll `\S+` $line -1 }}
{{- if not (regexMatch `\.arpa\.?$|/` .) }}{{ $zones = append $zones . }}{{ end }}
{{- end }}
{{- first $zones | default "" }}
{{- end }}
