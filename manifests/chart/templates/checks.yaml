{{- /* Renders nothing. These are the mistakes that the values schema cannot see or cannot explain. */}}
{{- $control := .Values.controller.namespace }}

{{- if eq $control .Release.Namespace }}
{{- fail (printf "controller.namespace must not be the release's (%s): the CA's key is kept away from the ramp" $control) }}
{{- end }}

{{- if not .Values.ca.existingSecret }}
{{- range lookup "rbac.authorization.k8s.io/v1" "ClusterRoleBinding" "" "egress-proxy-controller" | dig "subjects" list }}
{{- $before := .namespace | default $control }}
{{- if and (ne $before $control) (lookup "v1" "Secret" $before "egress-proxy-ca") (not (lookup "v1" "Secret" $control "egress-proxy-ca")) }}
{{- fail (printf "controller.namespace was %s; copy its Secret egress-proxy-ca to %s first, or the CA would be replaced" $before $control) }}
{{- end }}
{{- end }}
{{- end }}

{{- if kindIs "float64" .Values.image.tag }}
{{- fail "image.tag is a number, which YAML may have altered; put it in quotes" }}
{{- end }}

{{- $taken := dict "9901" "the admin port" }}
{{- range .Values.ports }}
{{- $port := include "egress-proxy.containerPort" . }}
{{- with get $taken $port }}
{{- fail (printf "ports: container port %s is already taken by %s" $port .) }}
{{- end }}
{{- $_ := set $taken $port (printf "port %d" (int .)) }}
{{- end }}
{{- with $port := include "egress-proxy.connectPort" . }}
{{- with get $taken $port }}
{{- fail (printf "connect.port %s is already taken by %s; choose another, or change ports" $port .) }}
{{- end }}
{{- end }}

{{- with .Values.upstreamCA }}
{{- if contains "PRIVATE KEY" . }}
{{- fail "upstreamCA holds a private key; give only certificates" }}
{{- else if not (regexMatch `(?m)^-----BEGIN CERTIFICATE-----\s*$` .) }}
{{- fail "upstreamCA is not PEM with its line breaks; use --set-file upstreamCA=FILE" }}
{{- end }}
{{- end }}

{{- /* No message here repeats the URL, which may hold a password. */}}
{{- with .Values.upstreamProxy }}
{{- $url := .url | default "" }}
{{- if regexMatch `(?s):.*@` (regexReplaceAll `^\w+://` $url "") }}
{{- fail "upstreamProxy.url holds a password; leave only the user there, and name a Secret in upstreamProxy.passwordSecret" }}
{{- else if and $url (not (regexMatch `^http://([-\w.~%+]+@)?([-\w.]+|\[[0-9A-Fa-f:.]+\]):[1-9][0-9]{0,4}/?$` $url)) }}
{{- fail "upstreamProxy.url must be http://[USER@]HOST:PORT, with USER percent-encoded" }}
{{- else if and .passwordSecret.name (not (contains "@" $url)) }}
{{- fail "upstreamProxy.passwordSecret needs a user in upstreamProxy.url: http://USER@HOST:PORT" }}
{{- else if and .noProxy (not $url) }}
{{- fail "upstreamProxy.noProxy needs upstreamProxy.url" }}
{{- end }}
{{- end }}

{{- range include "egress-proxy.ramps" . | fromJsonArray }}
{{- if or (eq .name "default") (hasSuffix "-metrics" .name) }}
{{- fail (printf "%s: the chart uses that name itself; choose another" .path) }}
{{- end }}
{{- if .values.autoscaling.enabled }}
{{- if eq .values.kind "DaemonSet" }}
{{- fail (printf "%s.autoscaling needs %s.kind Deployment" .path .path) }}
{{- else if gt (int .values.autoscaling.minReplicas) (int .values.autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" .path) }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.dns }}
{{- if and .enabled (or (eq .key "Corefile") (eq .configMap "egress-proxy-ca")) }}
{{- fail "dns.configMap and dns.key must name a file of its own for the Corefile to import: the controller overwrites it" }}
{{- end }}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if and .enabled (not .namespaces) }}
{{- fail "networkPolicy.enabled needs networkPolicy.namespaces" }}
{{- else if and .enabled (or (has $.Release.Namespace .namespaces) (has $control .namespaces)) }}
{{- fail "networkPolicy.namespaces must not list the ramp's namespace or the controller's: it would cut them off" }}
{{- end }}
{{- end }}

{{- with .Values.ingressPolicy }}
{{- if and .enabled $.Values.serviceMonitor.enabled (not .metricsFrom) }}
{{- fail "ingressPolicy would shut Prometheus out; name its pods in ingressPolicy.metricsFrom" }}
{{- end }}
{{- end }}

{{- with .Values.webhook }}
{{- if ne (not .existingSecret) (not (or .caBundle .certManagerCertificate)) }}
{{- fail "webhook.existingSecret goes together with webhook.caBundle or webhook.certManagerCertificate" }}
{{- else if and .caBundle .certManagerCertificate }}
{{- fail "give webhook.caBundle or webhook.certManagerCertificate, not both" }}
{{- else if and .caBundle (or (contains "PRIVATE KEY" .caBundle) (not (contains "-----BEGIN CERTIFICATE-----" .caBundle))) }}
{{- fail "webhook.caBundle must be PEM certificates and no key; use --set-file webhook.caBundle=FILE" }}
{{- else if and .refuseBadAliases (not .enabled) }}
{{- fail "webhook.refuseBadAliases needs webhook.enabled" }}
{{- else if eq (int .port) (int .adminPort) }}
{{- fail "webhook.port is taken by the admin port" }}
{{- else if and .hostNetwork (has 10250 (list (int .port) (int .adminPort))) }}
{{- fail "with webhook.hostNetwork, port 10250 is the kubelet's; set webhook.port and .adminPort to free ones" }}
{{- else if and .enabled (eq (include "egress-proxy.webhookSecret" $) (include "egress-proxy.caSecret" $)) }}
{{- fail "the webhook's Secret must not be the CA's: the webhook could read the CA's key" }}
{{- end }}
{{- end }}
