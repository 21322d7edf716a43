# Two PostgreSQL servers share port 5432, told apart by the name that the client sends in TLS.
#
# psql "host=orders.shop.svc sslmode=verify-full sslrootcert=/var/run/egress-proxy/ca.crt channel_binding=disable"
apiVersion: v1
kind: Service
metadata:
  name: orders
  namespace: shop
  annotations:
    egress-proxy/mode: reencrypt
    egress-proxy/target: orders.db.example.com
spec:
  type: ExternalName
  externalName: egress-proxy.egress-system.svc.cluster.local
  ports:
    - {name: postgresql, port: 5432, appProtocol: postgresql}
---
# psql "host=reports.db.example.com sslmode=verify-full sslrootcert=/var/run/egress-proxy/bundle.crt"
# From a Pod that links it. TLS is not opened, so channel binding and client certificates work.
apiVersion: v1
kind: Service
metadata:
  name: reports
  namespace: shop
  annotations:
    egress-proxy/mode: passthrough
spec:
  type: ExternalName
  externalName: reports.db.example.com
  ports:
    - {name: postgresql, port: 5432, appProtocol: postgresql}
