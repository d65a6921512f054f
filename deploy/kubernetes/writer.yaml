apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidstream-writer
spec:
  # One leader and one standby. The standby passes the readiness probe.
  replicas: 2
  # An old pod stops only when a new one is ready for the failover.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 15
  progressDeadlineSeconds: 1200
  selector:
    matchLabels: {app.kubernetes.io/component: writer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: writer}
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/component: writer}
      containers:
        - name: sidstream
          args: [run]
          ports:
            - {name: metrics, containerPort: 9464}
          # A standby needs the leader's resources after a failover. Ephemeral storage holds the vectors in /tmp.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sidstream-writer
spec:
  maxUnavailable: 1
  # An outage of Redis makes both pods unready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: writer}
