# For `promtool test rules`. Series have a sample each minute, and time() starts at 0.
rule_files: [../../manifests/chart/alerts.yaml]
tests:
  - name: the ramp and the controller go away
    interval: 1m
    input_series:
      - {series: egress_proxy_open_connections, values: 0x10 stale}
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="root"}', values: 1e9x10 stale}
    alert_rule_test:
      - {alertname: EgressProxyRampDown, eval_time: 15m}
      - alertname: EgressProxyRampDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No ramp is being scraped.}
      - {alertname: EgressProxyControllerDown, eval_time: 20m}
      - alertname: EgressProxyControllerDown
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No controller with a CA is being scraped. Without one, no leaf is issued or renewed."}

  - name: the root has 180 days and 5 minutes left, and the intermediate 28 days and 5 minutes
    interval: 1m
    input_series:
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="root"}', values: 15552300x10}
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="intermediate"}', values: 2419500x10}
    alert_rule_test:
      - {alertname: EgressProxyRootExpiresSoon, eval_time: 4m}
      - alertname: EgressProxyRootExpiresSoon
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A root expires within 180 days, and a new one needs every client to restart."}
      - {alertname: EgressProxyIntermediateExpiresSoon, eval_time: 4m}
      - alertname: EgressProxyIntermediateExpiresSoon
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The intermediate expires within 28 days.}

  - name: a real name's root has 100 days left
    interval: 1m
    input_series:
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="root"}', values: 1e9x10}
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="real-name"}', values: 8640000x10}
    alert_rule_test:
      - alertname: EgressProxyRootExpiresSoon
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A root expires within 180 days, and a new one needs every client to restart."}

  - name: the intermediate has 14 days and 5 minutes left
    interval: 1m
    input_series:
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="root"}', values: 1e9x10}
      - {series: 'egress_proxy_ca_expiry_timestamp_seconds{tier="intermediate"}', values: 1209900x10}
    alert_rule_test:
      - {alertname: EgressProxyCAExpiresVerySoon, eval_time: 4m}
      - alertname: EgressProxyCAExpiresVerySoon
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, tier: intermediate}
            exp_annotations: {summary: "The CA's intermediate expires within 14 days."}

  - name: leaves are not issued
    interval: 1m
    input_series:
      - {series: 'egress_proxy_connections_total{alias="shop/pay", result="no_certificate"}', values: 0+1x30}
      - {series: 'egress_proxy_connections_total{alias="shop/once", result="no_certificate"}', values: 0x5 1x25}
      - {series: 'egress_proxy_certificate_requests_total{outcome="signed"}', values: 0+1x30}
      - {series: 'egress_proxy_certificate_requests_total{outcome="denied"}', values: 0x5 1x25}
    alert_rule_test:
      - {alertname: EgressProxyNoCertificate, eval_time: 2m}
      - alertname: EgressProxyNoCertificate
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, alias: shop/pay}
            exp_annotations: {summary: The ramp cannot get a leaf for shop/pay.}
      - {alertname: EgressProxyRequestsDenied, eval_time: 5m}
      - alertname: EgressProxyRequestsDenied
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The signer denied a request. Its log says who asked for what.}
      - {alertname: EgressProxyRequestsDenied, eval_time: 25m}

  - name: one ramp of two is in trouble
    interval: 1m
    input_series:
      - {series: 'egress_proxy_source_up{pod="a", source="services"}', values: 0x10}
      - {series: 'egress_proxy_source_up{pod="b", source="services"}', values: 0x5 1x5}
      - {series: 'egress_proxy_open_connections{instance="a"}', values: 81x10}
      - {series: 'egress_proxy_open_connections{instance="b"}', values: 79x10}
      - {series: 'egress_proxy_max_connections{instance="a"}', values: 100x10}
      - {series: 'egress_proxy_max_connections{instance="b"}', values: 100x10}
    alert_rule_test:
      - {alertname: EgressProxySourceDown, eval_time: 9m}
      - alertname: EgressProxySourceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a, source: services}
            exp_annotations: {summary: "a cannot read services, and uses what it last knew."}
      - {alertname: EgressProxyNearConnectionLimit, eval_time: 4m}
      - alertname: EgressProxyNearConnectionLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a has over 80% of the connections that it may.}

  - name: one ramp sheds for memory
    interval: 1m
    input_series:
      - {series: 'egress_proxy_overload_total{pod="a", limit="memory", action="shed"}', values: 0x4 9x20}
      - {series: 'egress_proxy_overload_total{pod="a", limit="connections", action="shed"}', values: 0x25}
    alert_rule_test:
      - {alertname: EgressProxyOverloaded, eval_time: 4m}
      - alertname: EgressProxyOverloaded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a, limit: memory}
            exp_annotations: {summary: a is short of memory. Its log says who holds most.}
      - {alertname: EgressProxyOverloaded, eval_time: 20m}

  - name: 11% and 9% of connections fail
    interval: 1m
    input_series:
      - {series: 'egress_proxy_connections_total{alias="shop/pay", result="ok"}', values: 0+89x15}
      - {series: 'egress_proxy_connections_total{alias="shop/pay", result="dns_failed"}', values: 0+4x15}
      - {series: 'egress_proxy_connections_total{alias="shop/pay", result="connect_failed"}', values: 0+4x15}
      - {series: 'egress_proxy_connections_total{alias="shop/pay", result="remote_untrusted"}', values: 0+3x15}
      - {series: 'egress_proxy_connections_total{alias="shop/mail", result="denied"}', values: 0+91x15}
      - {series: 'egress_proxy_connections_total{alias="shop/mail", result="connect_failed"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: EgressProxyRemoteFailing, eval_time: 2m}
      - alertname: EgressProxyRemoteFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, alias: shop/pay}
            exp_annotations: {summary: Over 10% of connections to shop/pay do not reach its remote.}

  - name: connections time out, to a silent remote, a talking one and an idle one
    interval: 1m
    input_series:
      - {series: 'egress_proxy_connections_total{alias="shop/silent", result="timeout"}', values: 0+1x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/silent", direction="up"}', values: 0+500x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/silent", direction="down"}', values: 0x15}
      - {series: 'egress_proxy_connections_total{alias="shop/talking", result="timeout"}', values: 0+1x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/talking", direction="up"}', values: 0+500x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/talking", direction="down"}', values: 0+500x15}
      - {series: 'egress_proxy_connections_total{alias="shop/idle", result="timeout"}', values: 0+1x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/idle", direction="up"}', values: 500x15}
      - {series: 'egress_proxy_bytes_total{alias="shop/idle", direction="down"}', values: 500x15}
    alert_rule_test:
      - {alertname: EgressProxyRemoteSilent, eval_time: 2m}
      - alertname: EgressProxyRemoteSilent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, alias: shop/silent}
            exp_annotations: {summary: Connections to shop/silent time out with no byte from its remote. Check the firewall.}

  - name: a busy remote hangs for 90 minutes, and its clients wait on the connections that they have
    interval: 1m
    input_series:
      - {series: 'egress_proxy_requests_total{alias="shop/pay", code="2xx"}', values: 0+100x10 1000x89 1100+100x5}
      - {series: 'egress_proxy_remote_connections_total{alias="shop/pay", reused="false"}', values: 4x105}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/pay", pod="a"}', values: 0x10 60+60x89 0x5}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/pay", pod="b"}', values: 0x105}
    alert_rule_test:
      - {alertname: EgressProxyRemoteHanging, eval_time: 18m}
      - alertname: EgressProxyRemoteHanging
        eval_time: 20m
        exp_alerts: &hanging
          - exp_labels: {severity: warning, alias: shop/pay}
            exp_annotations: {summary: "Requests to shop/pay are waiting, and none succeeds."}
      - {alertname: EgressProxyRemoteHanging, eval_time: 100m, exp_alerts: *hanging}
      - {alertname: EgressProxyRemoteHanging, eval_time: 102m}

  - name: a remote has never answered, more clients come, and the ramp gives some of them 429
    interval: 1m
    input_series:
      - {series: 'egress_proxy_requests_total{alias="shop/pay", code="2xx"}', values: 0x10}
      - {series: 'egress_proxy_requests_total{alias="shop/pay", code="4xx"}', values: 0+50x10}
      - {series: 'egress_proxy_remote_connections_total{alias="shop/pay", reused="false"}', values: 1+1x10}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/pay"}', values: 0+60x10}
    alert_rule_test:
      - {alertname: EgressProxyRemoteHanging, eval_time: 7m, exp_alerts: *hanging}

  - name: waits by design
    interval: 1m
    input_series:
      # A stream beside calls that are answered.
      - {series: 'egress_proxy_requests_total{alias="shop/mixed", code="2xx"}', values: 0+100x30}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/mixed"}', values: 0+60x30}
      # A few calls, and then a stream on which nothing comes.
      - {series: 'egress_proxy_requests_total{alias="shop/stream", code="2xx"}', values: 0 3x29}
      - {series: 'egress_proxy_remote_connections_total{alias="shop/stream", reused="false"}', values: 0 1x29}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/stream"}', values: 0+60x30}
      # A hundred clients, each with a poll of eight minutes.
      - {series: 'egress_proxy_requests_total{alias="shop/poll", code="2xx"}', values: 0x7 100x7 200x7 300x7}
      - {series: 'egress_proxy_oldest_unanswered_seconds{alias="shop/poll"}', values: 0+60x7 0+60x7 0+60x7 0+60x7}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertname="EgressProxyRemoteHanging", alertstate="firing"}[30m])', eval_time: 30m}
