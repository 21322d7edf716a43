# Names that users put on, or read from, objects other than an alias's own annotations.
inject label: egress-proxy/inject
steered namespace: {egress-proxy/steer: "true"}
condition: egress-proxy/Ready
webhook route: /inject
admitted pod: {egress-proxy/links: pay, egress-proxy/wait-for-links: "false"}
refused pod: {egress-proxy/links: missing, egress-proxy/wait-for-links: "true"}
injected variables:
  PAY_SERVICE_HOST: pay.shop.svc.cluster.local
  PAY_SERVICE_PORT: "443"
  CLUSTER_DOMAIN: cluster.local
  SSL_CERT_FILE: /var/run/egress-proxy/bundle.crt
  CURL_CA_BUNDLE: /var/run/egress-proxy/bundle.crt
  REQUESTS_CA_BUNDLE: /var/run/egress-proxy/bundle.crt  # for the release's AWS_CA_BUNDLE too; see CHANGELOG.md
  GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: /var/run/egress-proxy/bundle.crt
  NODE_EXTRA_CA_CERTS: /var/run/egress-proxy/ca.crt
  JDK_JAVA_OPTIONS: >-  # the release's JAVA_TOOL_OPTIONS replaced the image's; see CHANGELOG.md
    -Djavax.net.ssl.trustStore=/var/run/egress-proxy/truststore.p12
    -Djavax.net.ssl.trustStoreType=PKCS12
# Those that the docs' commands and users' aliases name.
chart objects:
  - Service/egress-proxy
  - Deployment/egress-proxy
  - Deployment/egress-proxy-controller
