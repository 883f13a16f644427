# A coordinator and three workers, from the image that the Dockerfile beside this file builds.
#   kubectl create secret generic millrace --from-env-file=millrace.env    # MILLRACE_TOKEN, MILLRACE_API_KEY
#   kubectl apply -f kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: millrace}
  template:
    metadata:
      labels: {app: millrace}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: 620
      containers:
        - name: coordinator
          image: millrace:0.2.0
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --workers=0, --host=0.0.0.0, --cluster-host=0.0.0.0]
          envFrom:
            - secretRef: {name: millrace}
          ports:
            - {name: api, containerPort: 8080}
            - {name: cluster, containerPort: 7070}
          readinessProbe:
            httpGet: {path: /health, port: api}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: millrace}
---
# The coordinator keeps batches and their results here, so it must outlive the pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: millrace
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: millrace
spec:
  selector: {app: millrace}
  ports:
    - {port: 8080, targetPort: api}
---
apiVersion: v1
kind: Service
metadata:
  name: millrace-cluster
spec:
  # The coordinator is not ready until workers have joined, so they must reach it before that.
  publishNotReadyAddresses: true
  selector: {app: millrace}
  ports:
    - {port: 7070, targetPort: cluster}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace-worker
spec:
  replicas: 3
  selector:
    matchLabels: {app: millrace-worker}
  template:
    metadata:
      labels: {app: millrace-worker}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          image: millrace:0.2.0
          args: [worker, "--join=millrace-cluster:7070", --threads=4, --memory=7GB]
          env:
            - name: MILLRACE_TOKEN
              valueFrom:
                secretKeyRef: {name: millrace, key: MILLRACE_TOKEN}
          resources:
            limits: {cpu: "4", memory: 8G}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
