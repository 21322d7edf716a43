# Names that users put on, or read from, objects other than an alias's own annotations.
inject label: egress-proxy/inject
steered namespace: {egress-proxy/steer: "true"}
condition: egress-proxy/Ready
webhook routes: {Pod: /inject, Service: /validate}
admitted pod: {egress-proxy/links: pay, egress-proxy/wait-for-links: "false"}
refused pod: {egress-proxy/links: missing, egress-proxy/wait-for-links: "true"}
proxied pod: {egress-proxy/proxy-env: "true", egress-proxy/skip-variables: ssl_cert_file}
proxy variables:
  HTTPS_PROXY: http://egress-proxy.egress-system.svc.cluster.local:3128
  https_proxy: http://egress-proxy.egress-system.svc.cluster.local:3128
lists of direct names: [NO_PROXY, no_proxy, CLUSTER_NO_PROXY]
direct names: [localhost, 127.0.0.1, "::1", .svc, kubernetes.default]
skipped pod: {egress-proxy/skip-containers: app}
injected variables:
  PAY_SERVICE_HOST: pay.shop.svc.cluster.local
  PAY_SERVICE_PORT: "443"
  CLUSTER_DOMAIN: cluster.local
  SSL_CERT_FILE: /var/run/egress-proxy/bundle.crt
  CURL_CA_BUNDLE: /var/run/egress-proxy/bundle.crt
  REQUESTS_CA_BUNDLE: /var/run/egress-proxy/bundle.crt  # for AWS_CA_BUNDLE and GIT_SSL_CAINFO too; see CHANGELOG.md
  GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: /var/run/egress-proxy/bundle.crt
  NODE_EXTRA_CA_CERTS: /var/run/egress-proxy/ca.crt
  JDK_JAVA_OPTIONS: >-  # JAVA_TOOL_OPTIONS replaced the image's; see CHANGELOG.md
    -Djavax.net.ssl.trustStore=/var/run/egress-proxy/truststore.p12
    -Djavax.net.ssl.trustStoreType=PKCS12
# Those that the docs' commands and users' aliases name.
chart objects:
  - Service/egress-proxy
  - Deployment/egress-proxy
  - Deployment/egress-proxy-controller
  - Deployment/egress-proxy-webhook
alerts:
  - EgressProxyRampDown
  - EgressProxyNoCertificate
  - EgressProxyNearConnectionLimit
  - EgressProxyOverloaded
  - EgressProxyRemoteFailing
  - EgressProxyRemoteSilent
  - EgressProxyRemoteErrors
  - EgressProxyRemoteNotAnswering
  - EgressProxyRemoteHanging
  - EgressProxyControllerDown
  - EgressProxyRootExpiresSoon
  - EgressProxyIntermediateExpiresSoon
  - EgressProxyCAExpiresVerySoon
  - EgressProxyRequestsDenied
  - EgressProxySourceDown
  - EgressProxyWebhookDown
