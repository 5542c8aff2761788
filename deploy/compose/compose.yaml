# Mixwell on one GPU, with Prometheus and Grafana. Put lines of OWNER:TOKEN in secrets/tokens first.
# Ports are published on loopback. Add TLS before you publish 50051 more widely.
name: mixwell

services:
  mixwell:
    image: localhost/mixwell:0.2.0
    build: ../..
    restart: unless-stopped
    stop_grace_period: 35s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      MIXWELL_TOKEN_FILE: /etc/mixwell/tokens
    ports: ["127.0.0.1:50051:50051"]
    volumes:
      - state:/var/lib/mixwell
      - kernels:/var/cache/mixwell
      # The folder, not the file: an editor replaces a file, and the container would keep the old one.
      - ./secrets:/etc/mixwell:ro
    # The CPU back end loads its kernels from here.
    tmpfs: ["/tmp:exec,mode=1777"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/mixwell/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    restart: unless-stopped
    # Viewing needs no login, and there is no administrator with a default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mixwell.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/mixwell.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/mixwell.yaml:ro
      - ../helm/mixwell/monitoring/dashboard.json:/etc/grafana/dashboards/mixwell.json:ro

volumes:
  state:
  kernels:
  metrics:
