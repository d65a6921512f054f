apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # A Service named sidstream-writer would add variables such as SIDSTREAM_WRITER_PORT, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sidstream
          image: sidstream
          envFrom:
            - configMapRef: {name: sidstream}
            # SIDSTREAM_REDIS__URL, and any Kafka or S3 credentials.
            - secretRef: {name: sidstream}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          # Not /readyz: it fails during an outage and a recovery, and a restart would only prolong them.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: storage, mountPath: /var/lib/sidstream}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: storage
          persistentVolumeClaim: {claimName: sidstream-storage}
        # Numba's cache, a large index's vectors and a large build's scratch files. It must be on a disk, not in memory.
        - name: tmp
          emptyDir: {}
