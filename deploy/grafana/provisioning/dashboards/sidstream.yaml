apiVersion: 1
providers:
  - name: sidstream
    type: file
    options:
      path: /etc/grafana/dashboards
