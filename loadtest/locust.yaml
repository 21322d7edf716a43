# A locust master and two workers, for one run.
# docs/internals/load-testing.md makes the ConfigMap and the aliases.
apiVersion: v1
kind: Service
metadata: {name: locust}
spec:
  selector: {app: locust-master}
  ports: [{name: workers, port: 5557}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: locust-master}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 1800
  template:
    metadata:
      labels: {app: locust-master}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false   # they would be named LOCUST_…, as locust's settings are
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - name: files
          projected: {sources: [configMap: {name: locust}, configMap: {name: egress-proxy-ca}]}
      containers:
        - name: locust
          image: locustio/locust:2.48.0
          # The report goes to the log as one line, since no file can be copied from a pod that has ended.
          command:
            - sh
            - -c
            - |
              locust "$@" --html=/tmp/report.html 2>&1
              status=$?
              echo "report: $(gzip < /tmp/report.html | base64 -w0)"
              exit $status
            - locust
          args:
            - --locustfile=/load/locustfile.py
            - --master
            - --headless
            - --only-summary
            - --expect-workers=2   # the parallelism below
            - --expect-workers-max-wait=300
            - --users=20
            - --step-seconds=15
            - --passthrough=passthrough-{n}.load.svc
            - --reencrypt=reencrypt-{n}.load.svc
            - --aliases=20
            - --roots=/load/ca.crt,/load/remote.crt
          env:
            - name: LOCUST_DIRECT
              valueFrom: {configMapKeyRef: {name: locust, key: direct}}
          volumeMounts: [{name: files, mountPath: /load, readOnly: true}]
          resources: {requests: {cpu: 100m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: locust-worker}
spec:
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 1800
  template:
    metadata:
      labels: {app: locust-worker}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - name: files
          projected: {sources: [configMap: {name: locust}, configMap: {name: egress-proxy-ca}]}
      containers:
        - name: locust
          image: locustio/locust:2.48.0
          # The other options come from the master.
          args: [--locustfile=/load/locustfile.py, --worker, --master-host=locust]
          volumeMounts: [{name: files, mountPath: /load, readOnly: true}]
          resources: {requests: {cpu: 500m, memory: 256Mi}}   # it can use a whole core
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
