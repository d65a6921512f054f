# The writer, its standby and the compactor must all see the same files.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sidstream-storage
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
