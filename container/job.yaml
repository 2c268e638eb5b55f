# Measures between two pods on different nodes. Pod 0 prints the results.
#
#   kubectl create secret generic fabbench --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -f job.yaml
#   kubectl logs -f -l app=fabbench,batch.kubernetes.io/job-completion-index=0 --tail=-1
#
# For more ranks, change completions, parallelism and --ranks together.
apiVersion: v1
kind: Service
metadata:
  name: fabbench
spec:
  # Gives each pod the name fabbench-INDEX.fabbench.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: fabbench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fabbench
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: fabbench
    spec:
      subdomain: fabbench
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: fabbench
      containers:
        - name: fabbench
          # Name the registry to which you pushed the image.
          image: registry.example.com/fabbench:latest
          # Pods may start up to six times --timeout apart.
          args: [p2p, --join, "fabbench-0.fabbench:7471", --ranks, "2", --timeout, 60s]
          env:
            - name: FABBENCH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: fabbench
                  key: token
          securityContext:
            capabilities:
              # RDMA locks its buffers in memory.
              add: [IPC_LOCK]
          resources:
            limits:
              # Use the name that your RDMA device plugin offers.
              rdma/hca_shared_devices_a: 1
