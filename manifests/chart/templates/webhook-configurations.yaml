{{- define "egress-proxy.webhookMetadata" -}}
{{ include "egress-proxy.metadata" (list . "egress-proxy") }}
  annotations:
    # Or AKS edits each namespaceSelector, and the next server-side apply conflicts with it.
    admissions.enforcer/disabled: "true"
    {{- with .Values.webhook.certManagerCertificate }}
    cert-manager.io/inject-ca-from: {{ $.Values.controller.namespace }}/{{ . }}
    {{- end }}
{{- end }}

{{- if .Values.webhook.enabled }}
{{- $namespace := .Values.controller.namespace }}
{{- /* If empty, the controller or cert-manager writes it. */}}
{{- $roots := .Values.webhook.caBundle | default "" | b64enc }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "egress-proxy.webhookMetadata" . }}
webhooks:
  {{- /* Selectors have no "or", so there is one webhook for each place that the label may be. No Pod meets both. */}}
  {{- range $job := list "private" "inject" "debug" }}
  {{- range list "pod" "namespace" }}
  - name: {{ . }}.{{ $job }}.egress-proxy.internal
    admissionReviewVersions: [v1]
    sideEffects: None
    # For containers that a later webhook adds.
    reinvocationPolicy: IfNeeded
    clientConfig:
      {{- if eq $job "private" }}
      # The controller adds a secret path. Only there does the webhook tell of aliases and Services.
      service: {namespace: {{ quote $namespace }}, name: egress-proxy-webhook, port: 8443}
      {{- else }}
      service: {namespace: {{ quote $namespace }}, name: egress-proxy-webhook, path: /inject, port: 443}
      {{- end }}
      {{- with $roots }}
      caBundle: {{ . }}
      {{- end }}
    {{- if eq $job "private" }}
    # An error would show the path to the Pod's owner. The next webhook refuses a Pod that needed this one.
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
    {{- else if eq $job "inject" }}
    failurePolicy: Fail
    timeoutSeconds: 10
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    {{- else }}
    # `kubectl debug` is needed most while things are down.
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
    {{- end }}
    namespaceSelector:
      matchExpressions:
        # The webhook needs these Pods, so they must never need it. Nor may it change the one with the CA.
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ list "kube-system" $.Release.Namespace $namespace | uniq | toJson }}
        {{- if eq . "namespace" }}
        - {key: egress-proxy/inject, operator: In, values: ["true"]}
        {{- end }}
    objectSelector:
      matchExpressions:
        {{- if eq . "pod" }}
        - {key: egress-proxy/inject, operator: In, values: ["true"]}
        {{- else }}
        - {key: egress-proxy/inject, operator: NotIn, values: ["true", "false"]}
        {{- end }}
  {{- end }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "egress-proxy.webhookMetadata" . }}
webhooks:
  {{- /* As above: in a steered namespace every ExternalName Service is ours, and no Service meets both. */}}
  {{- range list "service" "namespace" }}
  - name: {{ . }}.validate.egress-proxy.internal
    admissionReviewVersions: [v1]
    sideEffects: None
    # A Service never waits for the webhook, even with refuseBadAliases.
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: {namespace: {{ quote $namespace }}, name: egress-proxy-webhook, path: /validate, port: 443}
      {{- with $roots }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: egress-proxy/steer, operator: {{ eq . "namespace" | ternary "In" "NotIn" }}, values: ["true"]}
    matchConditions:
      # It has a key that is ours or nearly so, or it names the ramp.
      - name: ours
        expression: >-
          [object.metadata.?annotations.orValue({}), object.metadata.?labels.orValue({}), object.spec.?selector.orValue({})]
          .exists(keys, keys.exists(key, key != 'egress-proxy/inject'
            && key.matches('(?i)(^|[^a-z])e[gr]{1,3}e?s{1,3}[-_.]?p[ro]{1,3}x|^egress/')))
          || object.spec.?externalName.orValue('').startsWith('egress-proxy.{{ $.Release.Namespace }}.svc')
          {{- if eq . "namespace" }}
          || object.spec.?type.orValue('') == 'ExternalName'
          {{- end }}
  {{- end }}
{{- end }}
