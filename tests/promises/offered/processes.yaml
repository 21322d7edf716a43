# For each command: the admin routes, the metrics, and the start-up events on standard error.
# A label lists the values that must be seen; others may come.
serve:
  routes: [/livez, /readyz, /metrics]
  metrics:
    egress_proxy_aliases: {type: gauge, labels: {state: [bad, ready]}}
    egress_proxy_bytes_total: {type: counter, labels: {alias: [shop/pay], direction: [down, up]}}
    egress_proxy_ca_expiry_timestamp_seconds: {type: gauge, labels: {tier: [intermediate, root]}}
    egress_proxy_caller_bytes_total: {type: counter, labels: {caller_namespace: [shop], direction: [down, up]}}
    egress_proxy_connections_total: {type: counter, labels: {alias: [shop/pay], mode: [reencrypt], result: [ok]}}
    egress_proxy_leaves: {type: gauge}
    egress_proxy_log_lines_dropped_total: {type: counter}
    egress_proxy_max_connections: {type: gauge}
    egress_proxy_memory_bytes: {type: gauge}
    egress_proxy_memory_limit_bytes: {type: gauge}
    egress_proxy_oldest_unanswered_seconds: {type: gauge, labels: {alias: [shop/played]}}
    egress_proxy_open_connections: {type: gauge}
    egress_proxy_overload_total: {type: counter, labels: {limit: [connections, memory, ports], action: [refused, shed]}}
    egress_proxy_process_cpu_seconds_total: {type: counter}
    egress_proxy_process_max_fds: {type: gauge}
    egress_proxy_process_open_fds: {type: gauge}
    egress_proxy_process_resident_memory_bytes: {type: gauge}
    egress_proxy_process_start_time_seconds: {type: gauge}
    egress_proxy_process_virtual_memory_bytes: {type: gauge}
    egress_proxy_remote_connections_total: {type: counter, labels: {alias: [shop/pay], reused: ["false", "true"]}}
    egress_proxy_requests_total: {type: counter, labels: {alias: [shop/pay], code: [2xx, 3xx, 4xx, 5xx, none]}}
    egress_proxy_response_seconds_bucket: {type: histogram, labels: {alias: [shop/pay]}}
    egress_proxy_response_seconds_count: {type: histogram, labels: {alias: [shop/pay]}}
    egress_proxy_response_seconds_sum: {type: histogram, labels: {alias: [shop/pay]}}
    egress_proxy_source_up: {type: gauge, labels: {source: [aliases, ca, policy]}}
    egress_proxy_stale_leaves: {type: gauge}
    egress_proxy_worker_restarts_total: {type: counter}
    egress_proxy_workers: {type: gauge}
    egress_proxy_workers_cpu_seconds_total: {type: counter}
    egress_proxy_workers_resident_memory_bytes: {type: gauge}
  events:
    listening: {address: string, port: number, timestamp: string, level: string}
    admin listening: {address: string, timestamp: string, level: string}
    starting: {cluster_domains: list, trust: string, max_connections: number, workers: number, openssl: string, forwarding: string, timestamp: string, level: string}
    ready: {aliases: number, timestamp: string, level: string}
controller:
  routes: [/livez, /readyz, /metrics]
  metrics:
    egress_proxy_ca_expiry_timestamp_seconds: {type: gauge, labels: {tier: [intermediate, root]}}
    egress_proxy_certificate_requests_total: {type: counter, labels: {outcome: [denied, signed]}}
    egress_proxy_process_cpu_seconds_total: {type: counter}
    egress_proxy_process_max_fds: {type: gauge}
    egress_proxy_process_open_fds: {type: gauge}
    egress_proxy_process_resident_memory_bytes: {type: gauge}
    egress_proxy_process_start_time_seconds: {type: gauge}
    egress_proxy_process_virtual_memory_bytes: {type: gauge}
    egress_proxy_source_up: {type: gauge, labels: {source: [certificatesigningrequests, egress-proxy-ca, egress-proxy-remote-ca, namespaces, secrets, services, steered namespaces, steering, webhook certificate]}}
  events:
    admin listening: {address: string, timestamp: string, level: string}
    ready: {timestamp: string, level: string}
webhook:
  routes: [/livez, /readyz, /metrics]
  metrics:
    egress_proxy_process_cpu_seconds_total: {type: counter}
    egress_proxy_process_max_fds: {type: gauge}
    egress_proxy_process_open_fds: {type: gauge}
    egress_proxy_process_resident_memory_bytes: {type: gauge}
    egress_proxy_process_start_time_seconds: {type: gauge}
    egress_proxy_process_virtual_memory_bytes: {type: gauge}
    egress_proxy_source_up: {type: gauge, labels: {source: [egress-proxy-remote-ca, namespaces, services, webhook certificate]}}
  events:
    admin listening: {address: string, timestamp: string, level: string}
    webhook listening: {address: string, timestamp: string, level: string}
    ready: {timestamp: string, level: string}
cluster-api:
  routes: [/livez, /readyz, /metrics]
  metrics:
    egress_proxy_process_cpu_seconds_total: {type: counter}
    egress_proxy_process_max_fds: {type: gauge}
    egress_proxy_process_open_fds: {type: gauge}
    egress_proxy_process_resident_memory_bytes: {type: gauge}
    egress_proxy_process_start_time_seconds: {type: gauge}
    egress_proxy_process_virtual_memory_bytes: {type: gauge}
    egress_proxy_source_up: {type: gauge, labels: {source: [clusters, services]}}
  events:
    admin listening: {address: string, timestamp: string, level: string}
