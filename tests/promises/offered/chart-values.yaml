# Between them, these sets give every value of the chart but `policy`, which is in policies.yaml.
# Each text and number is unlike anything else that the chart renders, so that a test can look for it.
everything:
  image: {repository: images.test/ramp, tag: some-tag, pullPolicy: Always, pullSecrets: [pull-secret]}
  ports: [41001, 41002]
  connect: {enabled: true, port: 41010}
  upstreamProxy:
    url: http://own-user@own-proxy.test:41011
    passwordSecret: {name: own-password, key: own-key}
    noProxy: [direct.test]
  upstreamCA: "-----BEGIN CERTIFICATE-----\ndXBzdHJlYW0=\n-----END CERTIFICATE-----\n"
  clusterDomain: [first.test, second.test]
  ramp:
    clusterIP: 192.0.2.41
    workers: 37
    autoscaling: {enabled: true, minReplicas: 41003, maxReplicas: 41004, targetCPUUtilizationPercentage: 41005}
    nodeSelector: {pool: ramp-pool}
    tolerations: [{key: ramp-taint}]
    affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: ramp-rack}]}}
    resources: {requests: {cpu: 41006m, memory: 41007Mi}, limits: {memory: 41008Mi}}
    drainTimeout: 41009
    disruptionBudget: true
    priorityClassName: ramp-priority
    podAnnotations: {note: ramp-note}
    podLabels: {tag: ramp-tag}
    extraArgs: [--idle-timeout=4h]
    extraEnv: [{name: RAMP_VARIABLE, value: ramp-value}]
  controller:
    namespace: own-control
    createNamespace: true
    replicas: 41020
    avoidRampNodes: true
    nodeSelector: {pool: controller-pool}
    tolerations: [{key: controller-taint}]
    resources: {requests: {cpu: 41021m, memory: 41022Mi}}
    disruptionBudget: true
    priorityClassName: controller-priority
    podAnnotations: {note: controller-note}
    podLabels: {tag: controller-tag}
    extraArgs: [--leaf-lifetime=6h]
    extraEnv: [{name: CONTROLLER_VARIABLE, value: controller-value}]
  ca: {existingSecret: own-ca}
  trust: {namespaceSelector: team=trusting}
  webhook:
    enabled: true
    refuseBadAliases: true
    replicas: 41031
    resources: {requests: {cpu: 41032m, memory: 41033Mi}}
    podAnnotations: {note: webhook-note}
    podLabels: {tag: webhook-tag}
    extraEnv: [{name: WEBHOOK_VARIABLE, value: webhook-value}]
    port: 41030
    adminPort: 41034
    hostNetwork: true
    existingSecret: own-webhook
    certManagerCertificate: own-certificate
  dns: {enabled: true, namespace: own-dns, configMap: own-snippets, key: own.override}
  clusterAPI:
    enabled: true
    resources: {requests: {cpu: 41040m, memory: 41041Mi}}
    podAnnotations: {note: agent-note}
    podLabels: {tag: agent-tag}
  networkPolicy:
    enabled: true
    namespaces: [fenced-namespace]
    allowClusterPods: true
    extraEgress: [{ports: [{port: 41050}]}]
  ingressPolicy:
    enabled: true
    metricsFrom: [{podSelector: {matchLabels: {app: own-scraper}}}]
    webhookFrom: [{ipBlock: {cidr: 192.0.2.64/28}}]
  serviceMonitor: {enabled: true, interval: 41060s, labels: {tag: monitor-tag}}
  alerts: {enabled: true, labels: {tag: alerts-tag}}
  dashboard:
    enabled: true
    namespace: own-grafana
    labels: {tag: dashboard-tag}
    annotations: {note: dashboard-note}

# What the set above rules out.
fixed replicas:
  image: {digest: "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"}
  clusterDomain: only.test
  ramp: {kind: Deployment, replicas: 41070, workers: auto}
  webhook:
    existingSecret: own-webhook
    caBundle: "-----BEGIN CERTIFICATE-----\nd2ViaG9vaw==\n-----END CERTIFICATE-----\n"
daemon set:
  image: {pullPolicy: Never}
  ramp: {kind: DaemonSet}
