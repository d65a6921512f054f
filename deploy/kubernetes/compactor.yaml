apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidstream-compactor
spec:
  replicas: 1
  # Two at once are safe, but would do the same rebuild twice.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: compactor}
  template:
    metadata:
      labels: {app.kubernetes.io/component: compactor}
    spec:
      containers:
        - name: sidstream
          args: [compact]
          ports:
            - {name: metrics, containerPort: 9465}
          # Thread pools are sized from the CPU limit. Ephemeral storage holds a rebuild's scratch files in /tmp.
          resources:
            requests: {cpu: "1", memory: 6Gi, ephemeral-storage: 12Gi}
            limits: {cpu: "4", memory: 6Gi}
