# Every optional part: a key, TLS, a shared cache, a closed network, monitoring and autoscaling.
# The namespaces, labels and Prometheus' address are examples.
gpus: 2
flags:
  max-unread-bytes: 67108864
  # Clients that share the prefix cache can tell from their latency what others have asked. If they
  # distrust each other, give each a cache_salt, or add `prefix-cache: false` here.
resources:
  requests: {cpu: 6, memory: 32Gi}
  limits: {memory: 32Gi}
sharedMemory: 8Gi
cache: {size: 100Gi}
drainSeconds: 120
secrets:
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
