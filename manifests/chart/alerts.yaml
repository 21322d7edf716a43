# A plain Prometheus rule file. `alerts.enabled` puts each group in a PrometheusRule beside the pods that it is about.
groups:
  - name: egress-proxy
    rules:
      - alert: EgressProxyRampDown
        expr: absent(egress_proxy_open_connections)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No ramp is being scraped.}
      - alert: EgressProxyNoCertificate
        expr: sum by (alias) (rate(egress_proxy_connections_total{result="no_certificate"}[2m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The ramp cannot get a leaf for {{ $labels.alias }}."}
      - alert: EgressProxyNearConnectionLimit
        expr: egress_proxy_open_connections / egress_proxy_max_connections > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ or $labels.pod $labels.instance }} has over 80% of the connections that it may."}
      - alert: EgressProxyOverloaded
        expr: sum without (action) (increase(egress_proxy_overload_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} is short of {{ $labels.limit }}. Its log says who holds most."
      # One failure stays in a rate for under two minutes, so it alone cannot last the `for` of these.
      - alert: EgressProxyRemoteFailing
        expr: >-
          sum by (alias) (rate(egress_proxy_connections_total{result=~"bad_alias|wrong_ramp|unconfirmed_caller|dns_failed|connect_failed|remote_untrusted|login_failed"}[2m]))
          / sum by (alias) (rate(egress_proxy_connections_total[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Over 10% of connections to {{ $labels.alias }} do not reach its remote."}
      # `timeout` also ends idle connections, so it counts only while clients send and the remote does not.
      - alert: EgressProxyRemoteSilent
        expr: >-
          sum by (alias) (rate(egress_proxy_connections_total{alias!="", result="timeout"}[2m])) > 0
          and sum by (alias) (rate(egress_proxy_bytes_total{direction="up"}[2m])) > 0
          and sum by (alias) (rate(egress_proxy_bytes_total{direction="down"}[2m])) == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Connections to {{ $labels.alias }} time out with no byte from its remote. Check the firewall."}
      # Over half fail in any way, or over 5% with a server's error: a 401 that asks for a login is ordinary. It is
      # one alert, so that an outage which changes its status goes on firing. The ramp's own 4xx are left out, or a
      # storm of its 429s would hide a dead remote.
      - alert: EgressProxyRemoteErrors
        expr: >-
          sum by (alias) (
            rate(egress_proxy_responses_total{status=~"5..|other"}[2m])
            or rate(egress_proxy_responses_total{status=~"40[1238]|429", source="remote"}[2m])
            or rate(egress_proxy_late_failures_total{cause=~"grpc_(unknown|deadline_exceeded|internal|unavailable|data_loss|unauthenticated|permission_denied|resource_exhausted)"}[2m])
          ) > 0.5 * sum by (alias) (
            rate(egress_proxy_responses_total[2m]) unless egress_proxy_responses_total{status=~"4..", source="ramp"}
          )
          or
          sum by (alias) (
            increase(egress_proxy_responses_total{status=~"5..|other"}[2m])
            or increase(egress_proxy_late_failures_total{cause=~"grpc_(unknown|deadline_exceeded|internal|unavailable|data_loss)"}[2m])
          ) > clamp_min(0.05 * sum by (alias) (
            increase(egress_proxy_responses_total[2m]) unless egress_proxy_responses_total{status=~"4..", source="ramp"}
          ), 3)
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.alias }} are failing. The dashboard says with what, and whose fault it is."}
      # Each namespace near the top is named, since two that took turns at it would never last the `for`.
      - alert: EgressProxyRateLimited
        expr: >-
          sum by (alias, caller_namespace) (rate(egress_proxy_responses_total[2m]))
          >= on (alias) group_left 0.8 * max by (alias) (sum by (alias, caller_namespace) (rate(egress_proxy_responses_total[2m])))
          and on (alias)
          sum by (alias) (rate(egress_proxy_responses_total{status="429", source="ramp"}[2m]))
          > 0.5 * sum by (alias) (rate(egress_proxy_responses_total[2m]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The ramp refuses most requests to {{ $labels.alias }} with 429. {{ or $labels.caller_namespace \"One caller\" }} sends most."
      # Long polls are slow and get given up, and watches are silent. So the next three look for a change from the
      # hour before, and ALERTS keeps each firing once the outage has become that hour.
      - alert: EgressProxyRemoteSlow
        expr: >-
          sum by (alias) (rate(egress_proxy_response_seconds_bucket{le="5.0"}[2m]))
          < 0.5 * sum by (alias) (rate(egress_proxy_response_seconds_count[2m]))
          and on (alias) (
            sum by (alias) (rate(egress_proxy_response_seconds_bucket{le="5.0"}[1h] offset 3m))
            > 0.8 * sum by (alias) (rate(egress_proxy_response_seconds_count[1h] offset 3m))
            and
            sum by (alias) (increase(egress_proxy_response_seconds_count[2m]) - ignoring (le) increase(egress_proxy_response_seconds_bucket{le="5.0"}[2m]))
            > 2.5 + 0.5 * sum by (alias) (increase(egress_proxy_response_seconds_count[10m] offset 3m) - ignoring (le) increase(egress_proxy_response_seconds_bucket{le="5.0"}[10m] offset 3m))
            or ALERTS{alertname="EgressProxyRemoteSlow", alertstate="firing"}
          )
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Most answers from {{ $labels.alias }} now take over 5 s."}
      - alert: EgressProxyRemoteStalling
        expr: >-
          sum by (alias) (egress_proxy_stalled_responses or increase(egress_proxy_late_failures_total{cause="stalled"}[2m]))
          > clamp_min(0.5 * sum by (alias) (increase(egress_proxy_responses_total{source="remote"}[2m])), 1.5)
          and on (alias) (
            sum by (alias) (increase(egress_proxy_responses_total{source="remote"}[1h] offset 3m)) > 30
            unless
            sum by (alias) (egress_proxy_stalled_responses or increase(egress_proxy_late_failures_total{cause="stalled"}[2m]))
            <= 3 * sum by (alias) (max_over_time(egress_proxy_stalled_responses[1h] offset 5m))
            or ALERTS{alertname="EgressProxyRemoteStalling", alertstate="firing"}
          )
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Responses from {{ $labels.alias }} begin, and then go silent."}
      - alert: EgressProxyRemoteNotAnswering
        expr: >-
          sum by (alias) (rate(egress_proxy_requests_total{code="none"}[2m]))
          / sum by (alias) (rate(egress_proxy_requests_total{code!="4xx"}[2m])) > 0.1
          and on (alias) (
            sum by (alias) (rate(egress_proxy_requests_total{code="none"}[1h] offset 3m))
            / sum by (alias) (rate(egress_proxy_requests_total{code!="4xx"}[1h] offset 3m)) < 0.05
            or ALERTS{alertname="EgressProxyRemoteNotAnswering", alertstate="firing"}
          )
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Over 10% of requests to {{ $labels.alias }} end with no response."}
      # A hang, where clients wait. Long polls and gRPC streams wait too, so an answer must be due: more clients
      # come, or the alias was busy. ALERTS keeps it firing once that hour has passed. Only 2xx and 3xx count as
      # answers, since the ramp makes 4xx and 5xx of its own.
      - alert: EgressProxyRemoteHanging
        expr: >-
          max by (alias) (egress_proxy_oldest_unanswered_seconds) > 60
          and on (alias) (
            sum by (alias) (rate(egress_proxy_remote_connections_total[5m])) > 0
            or sum by (alias) (increase(egress_proxy_requests_total{code=~"2xx|3xx"}[1h])) > 60
            or ALERTS{alertname="EgressProxyRemoteHanging", alertstate="firing"}
          )
          unless sum by (alias) (rate(egress_proxy_requests_total{code=~"2xx|3xx"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.alias }} are waiting, and none succeeds."}
  - name: egress-proxy-controller
    rules:
      - alert: EgressProxyControllerDown
        expr: absent(egress_proxy_ca_expiry_timestamp_seconds)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No controller with a CA is being scraped. Without one, no leaf is issued or renewed."}
      - alert: EgressProxyRootExpiresSoon
        expr: min(egress_proxy_ca_expiry_timestamp_seconds{tier=~"root|real-name"}) - time() < 180 * 86400
        labels: {severity: warning}
        annotations: {summary: "A root expires within 180 days, and a new one needs every client to restart."}
      # cert-manager's default is to renew with 30 days left.
      - alert: EgressProxyIntermediateExpiresSoon
        expr: min(egress_proxy_ca_expiry_timestamp_seconds{tier="intermediate"}) - time() < 28 * 86400
        labels: {severity: warning}
        annotations: {summary: The intermediate expires within 28 days.}
      - alert: EgressProxyCAExpiresVerySoon
        expr: min by (tier) (egress_proxy_ca_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: critical}
        annotations: {summary: "The CA's {{ $labels.tier }} expires within 14 days."}
      - alert: EgressProxyRequestsDenied
        expr: sum(increase(egress_proxy_certificate_requests_total{outcome="denied"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: The signer denied a request. Its log says who asked for what.}
  - name: egress-proxy-sources
    rules:
      - alert: EgressProxySourceDown
        expr: egress_proxy_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} cannot read {{ $labels.source }}, and uses what it last knew."
