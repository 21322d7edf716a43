# The keywords and forms that the stored policies, which have every key, do not use.
- enforcement: report
  crossNamespace: granted
  allowHosts: ["*", 192.0.2.1, "2001:db8::1"]
  allowRanges: ["fd00::/8", 192.0.2.1]
  namespaces: {shop: {exportsTo: ["*"], requireLinks: false, maxConnections: 5000}}
- crossNamespace: never
  allowHosts: []
# Those that 0.2.0 added.
- logRequests: true
  otherHosts: report
  namespaces: {"*": {otherHosts: refuse, maxConnections: 100}, shop: {logRequests: false, otherHosts: report}}
