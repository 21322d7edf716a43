# Printed by describe.py. The measurements' defaults are left out: they are a method, not an interface.
egress_proxy:
  egress_proxy:
    --version: {switch: true}
    -h: {switch: true}
    --help: {switch: true}
  egress_proxy demo:
    --once: {switch: true, variable: EGRESS_PROXY_ONCE}
  egress_proxy serve:
    --aliases: {value: true, variable: EGRESS_PROXY_ALIASES}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --listen: {value: true, repeats: true, variable: EGRESS_PROXY_LISTEN, default: ['127.0.0.1:8443=443', '127.0.0.1:8080=80']}
    --admin: {value: true, variable: EGRESS_PROXY_ADMIN, default: '127.0.0.1:9901'}
    --policy: {value: true, variable: EGRESS_PROXY_POLICY}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ca-dir: {value: true, variable: EGRESS_PROXY_CA_DIR}
    --upstream-ca: {value: true, variable: EGRESS_PROXY_UPSTREAM_CA}
    --resolver: {value: true, variable: EGRESS_PROXY_RESOLVER}
    --allow-range: {value: true, repeats: true, variable: EGRESS_PROXY_ALLOW_RANGE}
    --source-address: {value: true, repeats: true, variable: EGRESS_PROXY_SOURCE_ADDRESS}
    --leaf-lifetime: {value: true, variable: EGRESS_PROXY_LEAF_LIFETIME, default: 24h}
    --workers: {value: true, variable: EGRESS_PROXY_WORKERS, default: '1'}
    --hello-timeout: {value: true, variable: EGRESS_PROXY_HELLO_TIMEOUT, default: 10s}
    --connect-timeout: {value: true, variable: EGRESS_PROXY_CONNECT_TIMEOUT, default: 10s}
    --idle-timeout: {value: true, variable: EGRESS_PROXY_IDLE_TIMEOUT, default: 1h}
    --half-close-timeout: {value: true, variable: EGRESS_PROXY_HALF_CLOSE_TIMEOUT, default: 60s}
    --max-connections: {value: true, variable: EGRESS_PROXY_MAX_CONNECTIONS}
    --drain-delay: {value: true, variable: EGRESS_PROXY_DRAIN_DELAY, default: 0s}
    --drain-timeout: {value: true, variable: EGRESS_PROXY_DRAIN_TIMEOUT, default: 25s}
    --connect-listen: {value: true, variable: EGRESS_PROXY_CONNECT_LISTEN}
    --upstream-proxy: {value: true, variable: EGRESS_PROXY_UPSTREAM_PROXY}
    --no-proxy: {value: true, variable: EGRESS_PROXY_NO_PROXY}
    --memory-limit: {value: true, variable: EGRESS_PROXY_MEMORY_LIMIT}
  egress_proxy controller:
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --admin: {value: true, variable: EGRESS_PROXY_ADMIN, default: '127.0.0.1:9901'}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --ca-secret: {value: true, variable: EGRESS_PROXY_CA_SECRET, default: egress-proxy-ca}
    --supplied-ca: {switch: true, variable: EGRESS_PROXY_SUPPLIED_CA}
    --leaf-lifetime: {value: true, variable: EGRESS_PROXY_LEAF_LIFETIME, default: 24h}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
    --ramp-account: {value: true, variable: EGRESS_PROXY_RAMP_ACCOUNT, default: egress-proxy}
    --policy: {value: true, variable: EGRESS_PROXY_POLICY}
    --trust-selector: {value: true, variable: EGRESS_PROXY_TRUST_SELECTOR}
    --dns-configmap: {value: true, variable: EGRESS_PROXY_DNS_CONFIGMAP}
    --dns-key: {value: true, variable: EGRESS_PROXY_DNS_KEY, default: egress-proxy.override}
    --resolver: {value: true, variable: EGRESS_PROXY_RESOLVER}
    --external-webhook: {switch: true, variable: EGRESS_PROXY_EXTERNAL_WEBHOOK}
    --webhook-secret: {value: true, variable: EGRESS_PROXY_WEBHOOK_SECRET}
  egress_proxy webhook:
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --listen: {value: true, variable: EGRESS_PROXY_LISTEN, default: '127.0.0.1:10250'}
    --admin: {value: true, variable: EGRESS_PROXY_ADMIN, default: '127.0.0.1:9901'}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --cert-secret: {value: true, variable: EGRESS_PROXY_CERT_SECRET, default: egress-proxy-webhook-tls}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
    --policy: {value: true, variable: EGRESS_PROXY_POLICY}
    --trust-selector: {value: true, variable: EGRESS_PROXY_TRUST_SELECTOR}
    --refuse-bad-aliases: {switch: true, variable: EGRESS_PROXY_REFUSE_BAD_ALIASES}
    --resolver: {value: true, variable: EGRESS_PROXY_RESOLVER}
  egress_proxy cluster-api:
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --admin: {value: true, variable: EGRESS_PROXY_ADMIN, default: '127.0.0.1:9901'}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
  egress_proxy check:
    argument 1: {value: true, required: true, repeats: true}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --strict: {switch: true, variable: EGRESS_PROXY_STRICT}
    --ramp-ports: {value: true, variable: EGRESS_PROXY_RAMP_PORTS}
  egress_proxy aliases:
    --aliases: {value: true, variable: EGRESS_PROXY_ALIASES}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --policy: {value: true, variable: EGRESS_PROXY_POLICY}
    --output: {value: true, variable: EGRESS_PROXY_OUTPUT, choices: [table, json], default: table}
    -o: {value: true, variable: EGRESS_PROXY_OUTPUT, choices: [table, json], default: table}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
  egress_proxy explain:
    argument 1: {value: true, required: true}
    --from: {value: true, required: true, variable: EGRESS_PROXY_FROM}
    --port: {value: true}
    --http: {switch: true, variable: EGRESS_PROXY_HTTP}
    --aliases: {value: true, variable: EGRESS_PROXY_ALIASES}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --policy: {value: true, variable: EGRESS_PROXY_POLICY}
    --allow-range: {value: true, repeats: true, variable: EGRESS_PROXY_ALLOW_RANGE}
    --source-address: {value: true, repeats: true, variable: EGRESS_PROXY_SOURCE_ADDRESS}
    --upstream-ca: {value: true, variable: EGRESS_PROXY_UPSTREAM_CA}
    --resolver: {value: true, variable: EGRESS_PROXY_RESOLVER}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
    --connect: {switch: true, variable: EGRESS_PROXY_CONNECT}
    --method: {value: true, variable: EGRESS_PROXY_METHOD}
    --path: {value: true, variable: EGRESS_PROXY_PATH}
    --listen: {value: true, repeats: true, variable: EGRESS_PROXY_LISTEN, default: ['127.0.0.1:8443=443', '127.0.0.1:8080=80']}
    --connect-listen: {value: true, variable: EGRESS_PROXY_CONNECT_LISTEN}
    --admin: {value: true, variable: EGRESS_PROXY_ADMIN, default: '127.0.0.1:9901'}
    --upstream-proxy: {value: true, variable: EGRESS_PROXY_UPSTREAM_PROXY}
    --no-proxy: {value: true, variable: EGRESS_PROXY_NO_PROXY}
  egress_proxy suggest:
    argument 1: {value: true, repeats: true}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
    --ramp-namespace: {value: true, variable: EGRESS_PROXY_RAMP_NAMESPACE, default: egress-system}
    --ramp-service: {value: true, variable: EGRESS_PROXY_RAMP_SERVICE, default: egress-proxy}
  egress_proxy ca: {}
  egress_proxy ca init:
    argument 1: {value: true, required: true}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
  egress_proxy ca renew:
    argument 1: {value: true}
    --ca-secret: {value: true, variable: EGRESS_PROXY_CA_SECRET, default: egress-proxy-ca}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --ca-dir: {value: true, variable: EGRESS_PROXY_CA_DIR}
    --root-key: {value: true, required: true, variable: EGRESS_PROXY_ROOT_KEY}
  egress_proxy ca rotate: {}
  egress_proxy ca rotate add:
    argument 1: {value: true}
    --ca-secret: {value: true, variable: EGRESS_PROXY_CA_SECRET, default: egress-proxy-ca}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --ca-dir: {value: true, variable: EGRESS_PROXY_CA_DIR}
    --root-key: {value: true, variable: EGRESS_PROXY_ROOT_KEY}
    --cluster-domain: {value: true, repeats: true, variable: EGRESS_PROXY_CLUSTER_DOMAIN}
  egress_proxy ca rotate switch:
    argument 1: {value: true}
    --ca-secret: {value: true, variable: EGRESS_PROXY_CA_SECRET, default: egress-proxy-ca}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --ca-dir: {value: true, variable: EGRESS_PROXY_CA_DIR}
  egress_proxy ca rotate drop:
    argument 1: {value: true}
    --ca-secret: {value: true, variable: EGRESS_PROXY_CA_SECRET, default: egress-proxy-ca}
    --namespace: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    -n: {value: true, variable: EGRESS_PROXY_NAMESPACE, default: egress-control}
    --kubeconfig: {value: true, variable: EGRESS_PROXY_KUBECONFIG}
    --ca-dir: {value: true, variable: EGRESS_PROXY_CA_DIR}
loadtest.compare:
  loadtest.compare:
    --mode: {value: true, repeats: true, choices: [passthrough, reencrypt, http]}
    --workload: {value: true, repeats: true, choices: [small, bulk, connect, handshake, pooled, h2]}
    --rounds: {value: true}
    --seconds: {value: true}
    --prefix: {value: true}
    --json: {value: true}
    --chart: {value: true}
    --from-json: {value: true}
loadtest.footprint:
  loadtest.footprint:
    --connections: {value: true}
    --aliases: {value: true}
    --idle: {value: true}
    --rounds: {value: true}
    --seconds: {value: true}
loadtest.local:
  loadtest.local:
    argument 1: {value: true, repeats: true}
    --aliases: {value: true}
    --html: {value: true}
    --round-trip: {value: true}
loadtest.scale:
  loadtest.scale:
    --aliases: {value: true}
    --pods: {value: true}
loadtest.soak:
  loadtest.soak:
    --seconds: {value: true}
loadtest.distance:
  loadtest.distance:
    --round-trip: {value: true}
    --requests: {value: true}
loadtest.fairness:
  loadtest.fairness:
    --only: {value: true, repeats: true, choices: [streams, chunks, reconnects, hellos, names, stalled, memory, ports, idle, distant]}
    --seconds: {value: true}
loadtest.profile:
  loadtest.profile:
    --only: {value: true, repeats: true, choices: [passthrough connect, reencrypt connect, http connect, passthrough small, reencrypt small, http small, http pooled, http h2]}
    --functions: {switch: true}
    --calls: {switch: true}
    --no-calls: {switch: true}
    --record: {switch: true}
loadtest.rules:
  loadtest.rules:
    --rounds: {value: true}
    --seconds: {value: true}
