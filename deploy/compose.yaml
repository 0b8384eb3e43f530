# Paceline on the CPU, with Prometheus and Grafana; see docs/monitoring.md.
#   export PACELINE_API_KEY=$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up
name: paceline
services:
  paceline:
    build: {context: .., dockerfile: deploy/Dockerfile, args: {DEVICE: cpu}}
    command: [serve, "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}"]
    environment:
      PACELINE_API_KEY: "${PACELINE_API_KEY:?set it to the key that clients will send}"
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: ["models:/cache"]
    shm_size: 1gb
    stop_grace_period: 75s  # longer than --drain-timeout

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.3.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/paceline.json
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/paceline.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/paceline.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/paceline.json:ro

volumes:
  models:
