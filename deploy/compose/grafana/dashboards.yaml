apiVersion: 1
providers:
  - name: Mixwell
    type: file
    options:
      path: /etc/grafana/dashboards
