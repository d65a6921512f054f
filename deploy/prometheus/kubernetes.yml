# The part to add to a Prometheus that runs in the cluster.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: sidstream
    scrape_interval: 15s
    # Pods, not a Service: a stalled writer is unready, and that is when its metrics matter most.
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=sidstream
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: metrics;Running
        action: keep
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
