# Kafka and Redis are yours to provide. See docs/operations/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# Add server.yaml for `sidstream serve`. See docs/serving.md.
resources: [storage.yaml, writer.yaml, compactor.yaml]

# What the pods of all services share.
patches:
  - path: pod.yaml
    target: {kind: Deployment}

labels:
  - pairs: {app.kubernetes.io/name: sidstream}
    includeSelectors: true

images:
  - name: sidstream
    newName: registry.example.com/sidstream
    newTag: 0.3.0

# The map's name ends in a hash of these, so changing one rolls the pods.
configMapGenerator:
  - name: sidstream
    literals:
      - SIDSTREAM_INDEX__NAME=default
      - SIDSTREAM_INDEX__DIMENSION=384
      - SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS=kafka:9092
      - SIDSTREAM_STORAGE__URL=/var/lib/sidstream
      - SIDSTREAM_METRICS__HOST=0.0.0.0
      - SIDSTREAM_LOG__FORMAT=json
