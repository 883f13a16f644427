# Trains on two pods, with a harvest manager in each. It has not been run on a cluster.
# The image needs PyTorch, Millrace's wheel and this folder's scripts.
#   kubectl exec trainer-0 -- millrace-harvest submit -- python train_classifier.py resnet18
#   millrace harvest list --via 'kubectl exec trainer-0 --' --via 'kubectl exec trainer-1 --' \
#     --remote-program millrace-harvest
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: trainer
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: trainer
spec:
  serviceName: trainer
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: trainer
  template:
    metadata:
      labels:
        app: trainer
    spec:
      containers:
        # One container, since side tasks are the manager's children and need the trainer's GPUs.
        - name: trainer
          image: trainer:latest
          command:
            - bash
            - -c
            - |
              millrace-harvest start &
              exec torchrun --nnodes 2 --nproc-per-node 4 --rdzv-backend c10d \
                --rdzv-endpoint trainer-0.trainer:29500 train_pipelining.py --layers 16 --steps 1000000
          env:
            - name: MILLRACE_HOME
              value: /millrace
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: queue
              mountPath: /millrace
  # Each pod keeps its name and its volume, so its queue survives a restart.
  volumeClaimTemplates:
    - metadata:
        name: queue
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
