image:
  repository: egress-proxy
  tag: ""       # the chart's appVersion if empty
  digest: ""    # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: []   # names; each must exist in both namespaces

# The ports that pods may dial on an alias.
ports: [80, 443, 5432, 6379, 6443]

# A port that takes CONNECT, for pods that have HTTPS_PROXY from the annotation egress-proxy/proxy-env.
connect:
  enabled: false
  port: 3128

# The policy file, such as {allowHosts: ["*.example.com"], allowRanges: [10.20.0.0/16]}.
# Running pods reload it, so an edit restarts nothing.
policy: {}

# Roots to trust for remotes beside the public ones, as PEM. A change rolls the ramp.
upstreamCA: ""

# A proxy through which the ramp reaches every remote, by CONNECT.
upstreamProxy:
  url: ""   # http://[USER@]HOST:PORT, where HOST is a full DNS name or an address
  # A Secret in the release's namespace with USER's password. It is read when a pod starts.
  passwordSecret:
    name: ""
    key: password
  noProxy: []   # names, *. patterns and ranges that are dialled directly

# A name, or a list of them. If empty, the pods read it from their resolv.conf.
clusterDomain: ""

ramp:
  kind: Deployment   # or DaemonSet: one pod on each selected node
  replicas: 2
  # The Service's address. Linked Pods hold it in their hosts file, so pin it to outlast a reinstall.
  clusterIP: ""
  # Processes that carry traffic in each pod; raise the requests to match. `auto` follows the CPU limit,
  # or the node's cores if there is none.
  workers: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    targetCPUUtilizationPercentage: 70   # of resources.requests.cpu
  # The nodes whose addresses the firewall knows.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # No CPU limit: throttling delays every connection of a pod. Given a memory limit, the ramp keeps within it.
  resources:
    requests: {cpu: 200m, memory: 192Mi}
  # Seconds that open connections get when a pod stops. The pod's grace period is 10 more.
  drainTimeout: 25
  disruptionBudget: true
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraArgs: []   # flags of `egress-proxy serve`, such as --idle-timeout=4h
  extraEnv: []    # `explain` sees these too, so set EGRESS_PROXY_RESOLVER here and not as a flag

# More ramps, by name, such as {payments: {nodeSelector: {example.com/egress: payments}}}. Each takes the keys of
# `ramp`, and has its values for the rest. `policy.namespaces.NAMESPACE.ramp` says whose it is.
extraRamps: {}

controller:
  # Holds the CA's key, and is kept on uninstall. It may exist already.
  namespace: egress-control
  # false never renders the Namespace. Use that with `helm template`, so that no render holds the CA's.
  createNamespace: true
  replicas: 2
  # Stay off the nodes that match a ramp's nodeSelector. Turn it off if every node does.
  avoidRampNodes: true
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 20m, memory: 192Mi}
  disruptionBudget: true
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraArgs: []   # flags of `egress-proxy controller`, such as --leaf-lifetime=6h
  extraEnv: []

ca:
  # A Secret in controller.namespace with ca.crt, tls.crt and tls.key. If empty, the controller makes a CA.
  existingSecret: ""

intercept:
  # Hosts and *. patterns whose TLS an alias may ask the ramp to open. Each gets a root of its own, which is
  # withdrawn when it leaves this list.
  hosts: []

trust:
  # Which namespaces get the ConfigMap egress-proxy-ca, as for `kubectl get -l`. All, if empty.
  namespaceSelector: ""

# Gives trust and links to Pods labelled egress-proxy/inject=true, or in a namespace that is, and checks
# aliases as they are written. Its pods have an account of their own, in the controller's namespace, and
# follow the controller's nodes, tolerations, priority, disruptionBudget, podAnnotations and podLabels.
webhook:
  enabled: true
  refuseBadAliases: false   # true refuses a new Service that is wrong too, not only an edit that spoils one
  replicas: 2
  resources: {}   # the controller's if empty
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  port: 10250   # a managed control plane's firewall usually lets this one through; on Fargate it is taken
  adminPort: 9901
  # For an API server that cannot reach pods. Both ports must then be free on the nodes, which 10250 is not.
  hostNetwork: false
  # A Secret in controller.namespace with tls.crt and tls.key for egress-proxy-webhook.NAMESPACE.svc.
  # If empty, the controller makes one. If not, give one of the next two.
  existingSecret: ""
  caBundle: ""                 # its root, as PEM
  certManagerCertificate: ""   # the Certificate that writes it, whose root cert-manager then fills in

# A snippet for CoreDNS to import, which steers aliases whose externalName is the remote itself.
dns:
  enabled: false
  namespace: kube-system
  configMap: coredns-custom
  key: egress-proxy.override

# Keeps the alias NAME-controlplane-endpoint for each Cluster API Cluster. One pod with an account of its
# own, in the controller's namespace, and with its nodes, tolerations and priority.
clusterAPI:
  enabled: false
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  podAnnotations: {}
  podLabels: {}

# Denies the pods of these namespaces any way out of the cluster but the ramp.
networkPolicy:
  enabled: false
  namespaces: []
  allowClusterPods: true   # false leaves them only the ramp and the cluster's DNS
  extraEgress: []          # more egress rules, such as one for the API server

# Closes the admin ports and the webhook's to all others. Each list holds NetworkPolicy peers.
ingressPolicy:
  enabled: false
  metricsFrom: []   # Prometheus; the controller may always ask the ramp
  webhookFrom: []   # the API server; anyone, if empty

# These two need the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap with dashboard.json, for Grafana's sidecar to find.
dashboard:
  enabled: false
  namespace: ""   # the release's if empty
  labels: {grafana_dashboard: "1"}
  annotations: {}
