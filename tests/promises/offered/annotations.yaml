# Every annotation of a Service or a Secret, and every keyword that one takes. The key is a test key, and public.
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: pay
  annotations:
    egress-proxy/target: pay.remote.test
    egress-proxy/mode: reencrypt
    egress-proxy/host-header: preserve
    egress-proxy/server-name: front.remote.test
    egress-proxy/remote-ca: private
    egress-proxy/also-hosts: "a.remote.test, *.b.remote.test"
    egress-proxy/claim-ports: "false"
    egress-proxy/allow-namespaces: bank, ops
spec:
  type: ExternalName
  externalName: egress-proxy.egress-system.svc.cluster.local
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: db
  annotations:
    egress-proxy/mode: passthrough
    egress-proxy/host-header: remote
    egress-proxy/claim-ports: "true"
    egress-proxy/allow-namespaces: "*"
spec:
  type: ExternalName
  externalName: db.remote.test
  ports:
    - {port: 5432, targetPort: 15432, appProtocol: postgresql}
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: plain
spec:
  type: ExternalName
  externalName: plain.remote.test
---
apiVersion: v1
kind: Service
metadata:
  namespace: bank
  name: imported
spec:
  type: ExternalName
  externalName: pay.shop.svc.corp.test
---
apiVersion: v1
kind: ConfigMap
metadata: {namespace: shop, name: egress-proxy-remote-ca}
data:
  private: |
    -----BEGIN CERTIFICATE-----
    MIIC8zCCApigAwIBAgIUR1cyosjB/HPf2c/1ApgLgf8xb6owCgYIKoZIzj0EAwIw
    PDEVMBMGA1UECgwMZWdyZXNzLXByb3h5MSMwIQYDVQQDDBplZ3Jlc3MtcHJveHkg
    cm9vdCAyMTFmNThkZDAgFw0xNjEyMjUxOTE5MDFaGA8yMjI2MTEwODE5MTkwMVow
    PDEVMBMGA1UECgwMZWdyZXNzLXByb3h5MSMwIQYDVQQDDBplZ3Jlc3MtcHJveHkg
    cm9vdCAyMTFmNThkZDBZMBMGByqGSM49AgEGCCqGSM49AwEHA0IABMDCX1ViCIYP
    1HfXOP7UP1HfqbPRixWs9kncy4IrCNJojNUT6FJPjy0qhqBcSrS31dDzklwgH8L1
    6AETDRTHbfCjggF0MIIBcDAdBgNVHQ4EFgQUIR9Y3aVWk4//+3SdtdKvGKMvoaAw
    EgYDVR0TAQH/BAgwBgEB/wIBATAOBgNVHQ8BAf8EBAMCAYYwggEpBgNVHR4BAf8E
    ggEdMIIBGaAtMAWCA3N2YzATghFzdmMuY2x1c3Rlci5sb2NhbDAPgg1zdmMuY29y
    cC50ZXN0oYHnMBiCFmt1YmVybmV0ZXMuZGVmYXVsdC5zdmMwEYIPa3ViZS1zeXN0
    ZW0uc3ZjMCaCJGt1YmVybmV0ZXMuZGVmYXVsdC5zdmMuY2x1c3Rlci5sb2NhbDAf
    gh1rdWJlLXN5c3RlbS5zdmMuY2x1c3Rlci5sb2NhbDAigiBrdWJlcm5ldGVzLmRl
    ZmF1bHQuc3ZjLmNvcnAudGVzdDAbghlrdWJlLXN5c3RlbS5zdmMuY29ycC50ZXN0
    MAqHCAAAAAAAAAAAMCKHIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA
    MAoGCCqGSM49BAMCA0kAMEYCIQCe4Et95ClByoGEmjH5o0ESv7t24yIuSaTGmK+D
    0xGT4QIhAPu8s7pTCp0jCBCPK5Z0eoVJP4FfKgPoQLUYGLOzpim5
    -----END CERTIFICATE-----
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: vendor
  annotations:
    egress-proxy/mode: reencrypt
    egress-proxy/remote-tls: legacy
    egress-proxy/pool: "false"
    egress-proxy/allow-requests: GET /v1/*, POST /v1/charges
    egress-proxy/rate-limit: 100/s
    egress-proxy/credentials: token
    egress-proxy/client-cert: identity
    egress-proxy/fallbacks: eu.remote.test
spec:
  type: ExternalName
  externalName: us.remote.test
---
apiVersion: v1
kind: Service
metadata:
  namespace: shop
  name: usual
  annotations:
    egress-proxy/mode: reencrypt
    egress-proxy/remote-tls: modern
    egress-proxy/pool: "true"
    egress-proxy/rate-limit: 600/m
    egress-proxy/credentials: login
spec:
  type: ExternalName
  externalName: us.remote.test
---
apiVersion: v1
kind: Secret
metadata: {namespace: shop, name: token, annotations: {egress-proxy/hosts: "us.remote.test, eu.remote.test"}}
stringData: {Authorization: Bearer test-only}
---
apiVersion: v1
kind: Secret
metadata: {namespace: shop, name: login, annotations: {egress-proxy/hosts: us.remote.test}}
type: kubernetes.io/basic-auth
stringData: {username: shop, password: test-only}
---
apiVersion: v1
kind: Secret
metadata: {namespace: shop, name: identity, annotations: {egress-proxy/hosts: "*.remote.test"}}
type: kubernetes.io/tls
stringData:
  tls.crt: |
    -----BEGIN CERTIFICATE-----
    MIICMDCCAdWgAwIBAgIUEwu0l78UruaDR+jTUbqx5g8UkIEwCgYIKoZIzj0EAwIw
    QDEXMBUGA1UECgwOdHJ1c3RtZSB2MS4yLjExJTAjBgNVBAsMHFRlc3RpbmcgQ0Eg
    I3hVOWNMcFdVVjBlZi1UMkYwIBcNMTYwMTAxMDAwMDAwWhgPMjIyNjAxMDEwMDAw
    MDBaMEIxFzAVBgNVBAoMDnRydXN0bWUgdjEuMi4xMScwJQYDVQQLDB5UZXN0aW5n
    IGNlcnQgI1VDSUhQV1VzcmdVazhkQUQwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNC
    AATi3ORO0/zJjrx0b10KId8zvjHp7yUElBgEb4uNfbqyizkPfLKthAjPQiIdtdog
    e5pmmkfC7s36fg2BRJEd83Alo4GoMIGlMB0GA1UdDgQWBBQN7Q0OiQLqt0Ux3eoD
    dlZnFqjMlTAMBgNVHRMBAf8EAjAAMB8GA1UdIwQYMBaAFLwY7a6AeYlF87hU/AFO
    ytYw27zZMBkGA1UdEQEB/wQPMA2CC2NsaWVudC50ZXN0MA4GA1UdDwEB/wQEAwIF
    oDAqBgNVHSUBAf8EIDAeBggrBgEFBQcDAgYIKwYBBQUHAwEGCCsGAQUFBwMDMAoG
    CCqGSM49BAMCA0kAMEYCIQDUdvCiT+/PtE5esRr5KAJX3mehzWwoAkqcuR3C8w2B
    UAIhAI4Tyo/8VB7RSRFRrhXqP20ZpiszNtyMNt01Mhjw2y/e
    -----END CERTIFICATE-----
  tls.key: |
    -----BEGIN EC PRIVATE KEY-----
    MHcCAQEEINhaYfRxTQjdGhL0vH/bweS3EjgaXbP/kHXirSXvFmcyoAoGCCqGSM49
    AwEHoUQDQgAE4tzkTtP8yY68dG9dCiHfM74x6e8lBJQYBG+LjX26sos5D3yyrYQI
    z0IiHbXaIHuaZppHwu7N+n4NgUSRHfNwJQ==
    -----END EC PRIVATE KEY-----
