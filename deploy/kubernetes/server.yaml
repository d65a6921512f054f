# The image needs the `serve` extra, and the secret `sidstream` needs SIDSTREAM_SERVER__TOKEN.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidstream-server
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      containers:
        - name: sidstream
          # The version that your model was trained on. For `rank`, add --trained-on and the path of its export.
          args: [serve, --version, "1", --host, 0.0.0.0]
          ports:
            - {name: metrics, containerPort: 9466}
            - {name: http, containerPort: 8470}
          # Keep serving until the Service has stopped routing requests here.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          # One process uses about one core, so scale with `replicas`.
          resources:
            requests: {cpu: "1", memory: 8Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "2", memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sidstream-server
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sidstream-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: server}
