{{- /* What RBAC cannot say. Each policy judges our own ServiceAccounts, and nobody else's requests. */}}
{{- $ramps := list }}
{{- range include "egress-proxy.ramps" . | fromJsonArray }}
{{- $ramps = append $ramps (printf "system:serviceaccount:%s:%s" $.Release.Namespace .object) }}
{{- end }}
{{- $controller := printf "system:serviceaccount:%s:egress-proxy-controller" .Values.controller.namespace }}
{{- $dns := .Values.dns }}
{{- $webhook := include "egress-proxy.makesWebhookSecret" . }}
{{- $secrets := list (include "egress-proxy.caSecret" .) }}
{{- if $webhook }}{{ $secrets = append $secrets (include "egress-proxy.webhookSecret" .) }}{{ end }}

{{- /* Takes (list $ NAME USERS GROUP RESOURCE MORE_OPERATIONS...), and ends inside the policy's spec. */}}
{{- define "egress-proxy.admission" }}
{{- $metadata := include "egress-proxy.metadata" (slice . 0 2) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ $metadata }}
spec:
  policyName: {{ index . 1 }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ index . 3 | quote }}]
        apiVersions: [v1]
        resources: [{{ index . 4 }}]
        operations: [CREATE, UPDATE{{ range slice . 5 }}, {{ . }}{{ end }}]
  matchConditions:
    - name: ours
      expression: request.userInfo.username == '{{ index . 2 | join "' || request.userInfo.username == '" }}'
{{- end }}

{{- include "egress-proxy.admission" (list . "egress-proxy-ramp-signer" $ramps "certificates.k8s.io" "certificatesigningrequests") }}
  validations:
    - expression: object.spec.signerName == 'egress-proxy.internal/aliases'
      reason: Forbidden
      message: the ramp may ask only the signer egress-proxy.internal/aliases
    # No quota covers these, so keep each small. The ramp's own are under 1 KiB; a webhook may annotate them.
    - expression: >-
        size(object.spec.request) <= 8192 && !has(object.metadata.finalizers)
        && [object.metadata.?annotations.orValue({}), object.metadata.?labels.orValue({})].all(
          each, size(each) <= 16 && each.all(key, size(each[key]) <= 4096))
      reason: Forbidden
      message: the ramp's requests must be small, and have no finalizers

{{- include "egress-proxy.admission" (list . "egress-proxy-controller-secret" $controller "" "secrets") }}
  validations:
    # The type matters: Kubernetes fills a Secret of another type with any ServiceAccount's token.
    - expression: >-
        object.metadata.name in {{ toJson $secrets }}
        && (request.operation == 'UPDATE' || object.type == 'kubernetes.io/tls')
        || object.metadata.name == 'egress-proxy-real-names' && object.type == 'Opaque'
      reason: Forbidden
      message: the controller may write only its own Secrets

{{- if .Values.webhook.enabled }}
{{- $configurations := "mutatingwebhookconfigurations, validatingwebhookconfigurations" }}
{{- include "egress-proxy.admission" (list . "egress-proxy-controller-webhooks" $controller "admissionregistration.k8s.io" $configurations) }}
  variables:
    {{- /* All of a webhook but what the controller writes. dyn, since only one of the two kinds has a reinvocationPolicy. */}}
    {{- range $name, $object := dict "after" "object" "before" "oldObject" }}
    - name: {{ $name }}
      expression: >-
        dyn({{ $object }}).?webhooks.orValue([]).map(each, [
          each.?name, each.clientConfig.?url, each.?rules, each.?matchPolicy,
          each.clientConfig.?service.?namespace, each.clientConfig.?service.?name, each.clientConfig.?service.?port,
          each.name.endsWith('.private.egress-proxy.internal') ? optional.none() : each.clientConfig.?service.?path,
          {{- if not $webhook }}
          each.clientConfig.?caBundle,
          {{- end }}
          each.?namespaceSelector, each.?objectSelector, each.?matchConditions, each.?failurePolicy,
          each.?sideEffects, each.?timeoutSeconds, each.?admissionReviewVersions, each.?reinvocationPolicy])
    {{- end }}
  validations:
    # With more, it could have every Pod in the cluster sent to a server of its choice.
    - expression: >-
        {{- range list "annotations" "labels" "finalizers" "ownerReferences" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        variables.after == variables.before
      reason: Forbidden
      message: in a webhook configuration the controller may write only {{ if $webhook }}caBundle and {{ end }}the private paths
{{- end }}

{{- include "egress-proxy.admission" (list . "egress-proxy-controller-configmaps" $controller "" "configmaps") }}
  variables:
    - name: dns
      {{- if $dns.enabled }}
      expression: request.namespace == {{ squote $dns.namespace }} && object.metadata.name == {{ squote $dns.configMap }}
      {{- else }}
      expression: "false"
      {{- end }}
    - name: data
      expression: object.?data.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.?data.orValue({})"
  validations:
    - expression: variables.dns || object.metadata.name == 'egress-proxy-ca'
      reason: Forbidden
      message: the controller may write only its own ConfigMaps
    - expression: >-
        !variables.dns || (
          variables.data.all(key, key == {{ squote $dns.key }}
            || (key in variables.before && variables.before[key] == variables.data[key]))
          && variables.before.all(key, key == {{ squote $dns.key }} || key in variables.data)
          {{- range list "binaryData" "immutable" "metadata.labels" "metadata.annotations" "metadata.finalizers" "metadata.ownerReferences" }}
          {{- $optional := regexReplaceAll `(\w+)$` . "?${1}" }}
          && (oldObject == null ? !has(object.{{ . }}) : object.{{ $optional }} == oldObject.{{ $optional }})
          {{- end }})
      reason: Forbidden
      message: in the DNS ConfigMap the controller may write only the key {{ $dns.key }}

{{- include "egress-proxy.admission" (list . "egress-proxy-controller-status" $controller "" "services/status") }}
  validations:
    # A write to a Service's status can change its metadata, and so where an alias leads.
    - expression: >-
        {{- range list "metadata.?annotations" "metadata.?labels" "metadata.?finalizers" "metadata.?ownerReferences" "?status.?loadBalancer" }}
        object.{{ . }} == oldObject.{{ . }} &&
        {{- end }}
        object.?status.?conditions.orValue([]).filter(each, each.type != 'egress-proxy/Ready')
        == oldObject.?status.?conditions.orValue([]).filter(each, each.type != 'egress-proxy/Ready')
      reason: Forbidden
      message: on a Service the controller may write only the condition egress-proxy/Ready
