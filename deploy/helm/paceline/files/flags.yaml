# Written by `python -m tests.deploy.chart_flags`.
accepted:
- adaptive-drafts
- all2all-backend
- allowed-headers
- allowed-hosts
- allowed-methods
- allowed-origins
- api-server-count
- async-scheduling
- attention-backend
- attention-config
- block-size
- chat-template
- chat-template-content-format
- compilation-config
- config
- config-format
- cpu-offload-gb
- cudagraph-capture-sizes
- data-parallel-size
- decode-context-parallel-size
- default-chat-template-kwargs
- device
- device-memory-utilization
- disable-custom-all-reduce
- disable-fastapi-docs
- disable-log-requests
- disable-log-stats
- disable-uvicorn-access-log
- distributed-executor-backend
- draft-model
- draft-revision
- dtype
- enable-auto-tool-choice
- enable-chunked-prefill
- enable-dbo
- enable-expert-parallel
- enable-flashinfer-autotune
- enable-log-requests
- enable-prefix-caching
- enable-prompt-tokens-details
- enable-request-id-headers
- enable-return-routed-experts
- enable-tokenizer-info-endpoint
- enable-training-routes
- enforce-eager
- exclude-tools-when-tool-choice-none
- generation-config
- gpu-memory-utilization
- guided-decoding-backend
- headless
- hf-overrides
- host
- kernel-config
- kv-cache-dtype
- kv-cache-tokens
- language-model-only
- limit-mm-per-prompt
- load-format
- log-format
- log-level
- logprobs-mode
- long-prefill-token-threshold
- mamba-cache-mode
- max-cudagraph-capture-size
- max-drafts
- max-logprobs
- max-model-len
- max-num-batched-tokens
- max-num-queued-reqs
- max-num-queued-tokens
- max-num-seqs
- max-parallel-loading-workers
- max-restarts
- max-seq-len-to-capture
- max-unread-bytes
- max-waiting
- max-waiting-tokens
- mm-encoder-tp-mode
- mm-processor-cache-gb
- mm-processor-cache-type
- model-impl
- model-loader-extra-config
- moe-backend
- node-timeout
- optimization-level
- other-model-names
- override-generation-config
- pace-prefill
- performance-mode
- pipeline-parallel-size
- prefix-cache
- prefix-caching-hash-algo
- quantization
- ranks
- reasoning-parser
- response-role
- revision
- run-ahead
- runner
- safetensors-load-strategy
- scheduling-policy
- seed
- served-model-name
- skip-mm-profiling
- spec-method
- spec-model
- spec-tokens
- speculate
- speculative-config
- start-timeout
- step-timeout
- stream-interval
- suffix-cache
- swap-space
- task
- template-date
- tensor-parallel-size
- threads
- tokenizer-mode
- tool-call-parser
- trust-remote-code
- use-tqdm-on-load
- uvicorn-log-level
owned:
  admin-key: name a Secret in secrets.adminKey
  api-key: name a Secret in secrets.apiKey, or set serveWithoutKey
  cluster-secret: name a Secret in secrets.cluster
  drain-timeout: set drainSeconds
  grpc-port: set service.grpcPort
  hf-token: name a Secret in secrets.hubToken
  http-port: set service.httpPort
  leader: the chart sets it from nodes
  master-addr: the chart sets it from nodes
  master-port: the chart sets it from nodes
  model: set model
  nnodes: the chart sets it from nodes
  node-index: the chart sets it from nodes
  node-rank: the chart sets it from nodes
  nodes: the chart sets it from nodes
  port: set service.httpPort
  shutdown-timeout: set drainSeconds
  ssl-certfile: name a Secret in secrets.tls
  ssl-keyfile: name a Secret in secrets.tls
  tls-cert: name a Secret in secrets.tls
  tls-key: name a Secret in secrets.tls
refused:
  allow-credentials: a browser can send the API key in a header, which needs no flag
  data-parallel-address: use --nodes, --node-index and --leader
  data-parallel-rpc-port: use --nodes, --node-index and --leader
  data-parallel-size-local: use --nodes, --node-index and --leader
  data-parallel-start-rank: use --nodes, --node-index and --leader
  device-ids: set CUDA_VISIBLE_DEVICES
  download-dir: set HF_HUB_CACHE
  enable-eplb: experts never move; watch paceline:expert_choices_total, and leave it out
  enable-lora: merge the adapter into the weights, and serve that folder
  enable-sleep-mode: stop the server to free its memory
  grpc: vLLM's gRPC service is always on --grpc-port
  kv-cache-memory-bytes: use --kv-cache-tokens
  kv-events-config: no KV events are sent; have the gateway route by prefix
  kv-transfer-config: prefill and decode run in one cluster; use replicas behind a gateway
  lora-modules: merge the adapter into the weights, and serve that folder
  max-lora-rank: merge the adapter into the weights, and serve that folder
  max-loras: merge the adapter into the weights, and serve that folder
  num-gpu-blocks-override: use --kv-cache-tokens
  numa-bind: use --ranks numa
  root-path: have the proxy strip the prefix
  rope-scaling: use --hf-overrides, with a rope_scaling key
  rope-theta: use --hf-overrides, with a rope_theta key
  ssl-ca-certs: have a proxy check clients' certificates, or use --api-key
  structured-outputs-config: llguidance always enforces them, after any reasoning
  tokenizer: put the tokenizer's files in the model's folder
  tokenizer-revision: --revision covers the tokenizer too
  uds: use --host and --port
