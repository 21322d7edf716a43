# With their types in the line of a request that went well, from a caller that is no Pod.
fields:
  event: string
  connection: string
  time: string
  result: string
  detail: null
  sni: string
  alias: string
  mode: string
  protocol: string
  remote: string
  remote_address: string
  caller_address: string
  caller_namespace: string
  caller_pod: null
  reused: boolean
  requests: number
  bytes_up: number
  bytes_down: number
  duration_ms: number
request fields:
  event: string
  connection: string
  time: string
  alias: string
  caller_address: string
  caller_namespace: string
  caller_pod: null
  method: string
  path: string
  status: number
  grpc_status: null
  result: string
  duration_ms: number
values:
  mode: [passthrough, reencrypt]
  protocol: [tls, http, http2, postgresql, opaque]
results:
  - ok
  - bad_opening
  - no_name
  - short_name
  - unknown_alias
  - bad_alias
  - no_port
  - unknown_caller
  - denied
  - address_denied
  - over_limit
  - dns_failed
  - connect_failed
  - remote_untrusted
  - no_certificate
  - client_rejected
  - bad_http
  - timeout
  - reset
  - drained
