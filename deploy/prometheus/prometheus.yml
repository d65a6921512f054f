# For compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: sidstream
    static_configs:
      - targets: ["writer:9464", "compactor:9465"]
