allowHosts:
- remote.test
- '*.remote.test'
allowRanges:
- 127.0.0.0/29
callers:
  127.1.0.0/16: shop
  127.2.0.0/16: bank
  127.3.0.0/16: ops
  127.4.0.0/16: full
crossNamespace: approved
denyRanges:
- 127.0.0.2/32
enforcement: enforce
namespaces:
  bank:
    allowHosts:
    - '*.remote.test'
  full:
    maxConnections: 0
  shop:
    allowRanges:
    - 127.0.0.9/32
    exportsTo:
    - bank
    requireLinks: true
