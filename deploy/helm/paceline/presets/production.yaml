# Every optional part: TLS, a shared cache, a closed network, monitoring and autoscaling.
# The namespaces, labels and Prometheus' address are examples.
gpus: 2
flags:
  max-unread-bytes: 67108864
cache: {size: 100Gi}
drainSeconds: 120
secrets:
  # Clients with the same key share a prefix cache, so give those that distrust each other one each.
  apiKey: {name: paceline}
  hubToken: {name: paceline}
  tls: {name: paceline-tls}
service: {headless: true}
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  restrictEgress: true
  egress:  # the model hub
    - ports: [{port: 443}]
podMonitor:
  enabled: true
  labels: {release: prometheus}
  tlsConfig:
    serverName: paceline-api
    ca:
      secret: {name: paceline-tls, key: ca.crt}
prometheusRule:
  enabled: true
  labels: {release: prometheus}
dashboard: {enabled: true}
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
  minReplicas: 2
