# What the last release offers. Written by tests/support/surface.py; no name may go.
commands:
  paceline: [--version]
  serve: [model, --ranks, --ranks=$PACELINE_RANKS, --threads, --threads=$PACELINE_THREADS,
    --device, --device=$PACELINE_DEVICE, --device=auto, --device=cpu, --device=cuda,
    --gpu-memory-utilization, --gpu-memory-utilization=$PACELINE_GPU_MEMORY_UTILIZATION,
    --enforce-eager, --no-enforce-eager, --enforce-eager=$PACELINE_ENFORCE_EAGER,
    --load-format, --load-format=$PACELINE_LOAD_FORMAT, --load-format=auto, --load-format=dummy,
    --quantization, --quantization=$PACELINE_QUANTIZATION, --quantization=none,
    --quantization=int8, --host, --host=$PACELINE_HOST, --grpc-port, --grpc-port=$PACELINE_GRPC_PORT,
    --http-port, --http-port=$PACELINE_HTTP_PORT, --served-model-name, --served-model-name=$PACELINE_SERVED_MODEL_NAME,
    --api-key, --api-key=$PACELINE_API_KEY, --tls-cert, --tls-cert=$PACELINE_TLS_CERT,
    --tls-key, --tls-key=$PACELINE_TLS_KEY, --speculate, --speculate=$PACELINE_SPECULATE,
    --speculate=auto, --speculate=off, --speculate=ngram, --speculate=draft, --speculate=mtp,
    --speculate=dflash, --draft-model, --draft-model=$PACELINE_DRAFT_MODEL, --max-drafts,
    --max-drafts=$PACELINE_MAX_DRAFTS, --adaptive-drafts, --no-adaptive-drafts,
    --adaptive-drafts=$PACELINE_ADAPTIVE_DRAFTS, --run-ahead, --no-run-ahead,
    --run-ahead=$PACELINE_RUN_AHEAD, --pace-prefill, --no-pace-prefill, --pace-prefill=$PACELINE_PACE_PREFILL,
    --prefix-cache, --no-prefix-cache, --prefix-cache=$PACELINE_PREFIX_CACHE,
    --max-model-len, --max-model-len=$PACELINE_MAX_MODEL_LEN, --max-num-seqs,
    --max-num-seqs=$PACELINE_MAX_NUM_SEQS, --max-num-batched-tokens, --max-num-batched-tokens=$PACELINE_MAX_NUM_BATCHED_TOKENS,
    --kv-cache-tokens, --kv-cache-tokens=$PACELINE_KV_CACHE_TOKENS, --max-waiting,
    --max-waiting=$PACELINE_MAX_WAITING, --max-unread-bytes, --max-unread-bytes=$PACELINE_MAX_UNREAD_BYTES,
    --nodes, --nodes=$PACELINE_NODES, --nodes=$LWS_GROUP_SIZE, --node-index, --node-index=$PACELINE_NODE_INDEX,
    --node-index=$LWS_WORKER_INDEX, --leader, --leader=$PACELINE_LEADER, --leader=$LWS_LEADER_ADDRESS,
    --cluster-secret, --cluster-secret=$PACELINE_CLUSTER_SECRET, --node-timeout,
    --node-timeout=$PACELINE_NODE_TIMEOUT, --step-timeout, --step-timeout=$PACELINE_STEP_TIMEOUT,
    --max-restarts, --max-restarts=$PACELINE_MAX_RESTARTS, --drain-timeout, --drain-timeout=$PACELINE_DRAIN_TIMEOUT,
    --log-format, --log-format=$PACELINE_LOG_FORMAT, --log-format=text, --log-format=json,
    --log-level, --log-level=$PACELINE_LOG_LEVEL, --log-level=debug, --log-level=info,
    --log-level=warning, --log-level=error]
  generate: [prompt, --address, --api-key, --api-key=$PACELINE_API_KEY, --tls-ca,
    --model, --ranks, --device, --device=$PACELINE_DEVICE, --device=auto, --device=cpu,
    --device=cuda, --quantization, --quantization=none, --quantization=int8, --system,
    --chat, --raw, --max-tokens, --stop, --temperature, --top-p, --seed, --json-schema]
  speak: [text, --output, -o, --voice, --transcript, --address, --api-key, --api-key=$PACELINE_API_KEY,
    --tls-ca, --model, --ranks, --device, --device=$PACELINE_DEVICE, --device=auto,
    --device=cpu, --device=cuda, --quantization, --quantization=none, --quantization=int8,
    --max-tokens, --temperature, --top-k, --top-p, --seed]
  bench: [--address, --api-key, --api-key=$PACELINE_API_KEY, --tls-ca, --workload,
    --streams, --requests, --prompt-tokens, --max-tokens, --ignore-eos, --no-ignore-eos,
    --temperature, --top-p, --json-schema, --json]
routes:
  GET: [/health, /live, /metrics, /v1/models, '/v1/models/{model}', /tokenizer_info,
    /version]
  POST: [/v1/chat/completions, /v1/completions, /v1/audio/speech, /tokenize, /detokenize]
services:
  grpc.health.v1.Health: [Check(HealthCheckRequest)->HealthCheckResponse, Watch(HealthCheckRequest)->stream.HealthCheckResponse]
  grpc.reflection.v1alpha.ServerReflection: [ServerReflectionInfo(stream.ServerReflectionRequest)->stream.ServerReflectionResponse]
  paceline.v1.Inference: [Generate(GenerateRequest)->GenerateResponse, GenerateStream(GenerateRequest)->stream.GenerateResponse,
    Speak(SpeakRequest)->stream.SpeakResponse, ServerInfo(ServerInfoRequest)->ServerInfoResponse]
  vllm.grpc.engine.VllmEngine: [Generate(GenerateRequest)->stream.GenerateResponse,
    HealthCheck(HealthCheckRequest)->HealthCheckResponse, Abort(AbortRequest)->AbortResponse,
    GetModelInfo(GetModelInfoRequest)->GetModelInfoResponse, GetServerInfo(GetServerInfoRequest)->GetServerInfoResponse,
    GetLoads(GetLoadsRequest)->GetLoadsResponse, GetTokenizer(GetTokenizerRequest)->stream.GetTokenizerChunk]
messages:
  FinishReason: [FINISH_REASON_UNSPECIFIED=0, FINISH_REASON_STOP=1, FINISH_REASON_LENGTH=2,
    FINISH_REASON_TOOL_CALLS=3]
  GenerateRequest: ['text=1:string:oneof(prompt)', 'chat=2:Chat:oneof(prompt)',
    'token_ids=3:TokenIds:oneof(prompt)', 'max_tokens=4:uint32:optional', 'stop=5:string:repeated',
    'stop_token_ids=6:uint32:repeated', 'ignore_eos=7:bool', 'max_drafts=8:uint32:optional',
    'temperature=9:float:optional', 'top_k=10:uint32:optional', 'top_p=11:float:optional',
    'min_p=12:float:optional', 'seed=13:int64:optional', 'n=14:uint32:optional', 'logit_bias=15:GenerateRequest.LogitBiasEntry:repeated',
    'repetition_penalty=16:float:optional', 'presence_penalty=17:float:optional', 'frequency_penalty=18:float:optional',
    'penalize_since_tool_call=19:bool', 'logprobs=20:uint32:optional', 'prompt_logprobs=21:uint32:optional',
    'min_tokens=22:uint32', 'thinking_token_budget=23:uint32:optional', 'require_tool_call=24:bool',
    'json_schema=25:string:oneof(structured_output)', 'json_object=26:bool:oneof(structured_output)',
    'regex=27:string:oneof(structured_output)', 'choice=28:Strings:oneof(structured_output)',
    'grammar=29:string:oneof(structured_output)', 'grammar_from_first_token=30:bool',
    'cache_salt=31:string', 'include_stop_str_in_output=32:bool', 'keep_special_tokens=33:bool']
  GenerateRequest.LogitBiasEntry: ['key=1:uint32', 'value=2:float']
  Strings: ['values=1:string:repeated']
  Chat: ['messages=1:ChatMessage:repeated', 'tools=2:Tool:repeated', 'tool_choice=3:string',
    'tool_name=4:string', 'parallel_tool_calls=5:bool:optional', 'template_kwargs=6:string']
  ChatMessage: ['role=1:string', 'content=2:string', 'name=3:string', 'reasoning=4:string',
    'tool_calls=5:ToolCall:repeated', 'tool_call_id=6:string']
  Tool: ['name=1:string', 'description=2:string', 'parameters=3:string', 'strict=4:bool']
  ToolCall: ['index=1:uint32', 'id=2:string', 'name=3:string', 'arguments=4:string']
  TokenIds: ['ids=1:uint32:repeated']
  GenerateResponse: ['choices=1:Choice:repeated', 'usage=2:Usage', 'seed=3:int64:optional',
    'prompt_logprobs=4:Logprobs:repeated']
  Choice: ['index=1:uint32', 'text=2:string', 'token_ids=3:uint32:repeated', 'finish_reason=4:FinishReason',
    'logprobs=5:Logprobs:repeated', 'reasoning=6:string', 'tool_calls=7:ToolCall:repeated',
    'stop_string=8:string:oneof(matched_stop)', 'stop_token_id=9:uint32:oneof(matched_stop)']
  Logprobs: ['token_id=1:uint32', 'logprob=2:float', 'top_ids=3:uint32:repeated',
    'top_logprobs=4:float:repeated']
  Usage: ['prompt_tokens=1:uint32', 'completion_tokens=2:uint32', 'reasoning_tokens=6:uint32',
    'cached_tokens=3:uint32', 'draft_tokens=4:uint32', 'accepted_draft_tokens=5:uint32',
    'steps_by_accepted_drafts=7:uint32:repeated']
  SpeakRequest: ['text=1:string', 'voice=2:Voice', 'max_tokens=3:uint32:optional',
    'temperature=4:float:optional', 'top_k=5:uint32', 'top_p=6:float:optional',
    'seed=7:int64:optional', 'logprobs=8:bool', 'codes_only=9:bool', 'cache_salt=10:string']
  Voice: ['transcript=1:string', 'clip=2:bytes', 'frames=3:Codes:repeated']
  Codes: ['codes=1:uint32:repeated', 'logprobs=2:float:repeated']
  SpeakResponse: ['rows=1:Codes:repeated', 'frames=2:Codes:repeated', 'audio=3:bytes',
    'sample_rate=4:uint32', 'seed=5:int64:optional', 'finish_reason=6:FinishReason',
    'usage=7:Usage']
  ServerInfoRequest: []
  ServerInfoResponse: ['model=1:string', 'version=2:string', 'vocab_size=3:uint32',
    'max_model_len=4:uint32', 'max_drafts=5:uint32', 'ranks=6:RankInfo:repeated',
    'quantization=7:string']
  RankInfo: ['backend=1:string', 'weight_bytes=2:uint64', 'kv_cache_tokens=3:uint32']
metrics:
  vllm:num_requests_running: [gauge, engine, model_name]
  vllm:num_requests_waiting: [gauge, engine, model_name]
  vllm:kv_cache_usage_perc: [gauge, engine, model_name]
  vllm:cache_config_info: [gauge, block_size, engine, model_name, num_gpu_blocks]
  paceline:ready: [gauge, engine, model_name]
  paceline:draining: [gauge, engine, model_name]
  paceline:rank_kv_cache_usage: [gauge, engine, model_name, rank]
  vllm:prompt_tokens: [counter, engine, model_name]
  vllm:prompt_tokens_cached: [counter, engine, model_name]
  vllm:prefix_cache_queries: [counter, engine, model_name]
  vllm:prefix_cache_hits: [counter, engine, model_name]
  vllm:generation_tokens: [counter, engine, model_name]
  vllm:num_preemptions: [counter, engine, model_name]
  vllm:request_success: [counter, engine, finished_reason, model_name]
  vllm:admission_rejections: [counter, engine, model_name, reason]
  vllm:spec_decode_num_drafts: [counter, engine, model_name]
  vllm:spec_decode_num_draft_tokens: [counter, engine, model_name]
  vllm:spec_decode_num_accepted_tokens: [counter, engine, model_name]
  vllm:spec_decode_num_accepted_tokens_per_pos: [counter, engine, model_name,
    position]
  paceline:draft_tokens_per_pos: [counter, engine, model_name, position]
  paceline:verifies: [counter, engine, model_name, width]
  paceline:suspended_spans: [counter, engine, model_name]
  paceline:over_runs: [counter, engine, model_name]
  paceline:steps: [counter, engine, fed, model_name]
  paceline:step_seconds: [counter, engine, model_name, phase]
  paceline:expert_choices: [counter, engine, model_name, rank]
  paceline:restarts: [counter, cause, engine, model_name]
  paceline:paused_seconds: [counter, engine, model_name]
  vllm:time_to_first_token_seconds: [histogram, engine, le, model_name]
  vllm:inter_token_latency_seconds: [histogram, engine, le, model_name]
  vllm:request_time_per_output_token_seconds: [histogram, engine, le, model_name]
  vllm:e2e_request_latency_seconds: [histogram, engine, le, model_name]
  vllm:request_queue_time_seconds: [histogram, engine, le, model_name]
  vllm:request_prefill_time_seconds: [histogram, engine, le, model_name]
  vllm:request_decode_time_seconds: [histogram, engine, le, model_name]
  vllm:request_inference_time_seconds: [histogram, engine, le, model_name]
  vllm:request_prompt_tokens: [histogram, engine, le, model_name]
  vllm:request_generation_tokens: [histogram, engine, le, model_name]
  vllm:iteration_tokens_total: [histogram, engine, le, model_name]
chart:
  presets: [cpu, gpu, multi-node, production]
  values: [image, model, flags, env, replicas, nodes, gpus, resources, sharedMemory,
    cache, secrets, startupSeconds, preStopSeconds, drainSeconds, rollout, service,
    networkPolicy, disruptionBudget, podMonitor, prometheusRule, dashboard, autoscaling,
    podLabels, podAnnotations, nodeSelector, tolerations, affinity, runtimeClassName,
    priorityClassName, global]
  values.image: [repository, tag, pullPolicy, pullSecrets]
  values.resources: [requests, limits, claims]
  values.cache: [existingClaim, size, storageClass, accessMode]
  values.secrets: [apiKey, hubToken, cluster, tls]
  values.secrets.apiKey: [name, key]
  values.secrets.hubToken: [name, key]
  values.secrets.cluster: [name, key]
  values.secrets.tls: [name]
  values.rollout: [maxSurge, maxUnavailable]
  values.service: [type, headless, httpPort, grpcPort, annotations]
  values.networkPolicy: [enabled, clients, scrapers, restrictEgress, egress]
  values.disruptionBudget: [enabled, maxUnavailable]
  values.podMonitor: [enabled, labels, interval, tlsConfig]
  values.prometheusRule: [enabled, labels]
  values.dashboard: [enabled, labels]
  values.autoscaling: [enabled, prometheusUrl, minReplicas, maxReplicas, requestsPerReplica,
    query, scaleDownSeconds]
python:
  paceline.proto.inference_pb2: [Chat, ChatMessage, Choice, Codes, DESCRIPTOR,
    FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FINISH_REASON_UNSPECIFIED,
    FinishReason, GenerateRequest, GenerateResponse, Logprobs, RankInfo, ServerInfoRequest,
    ServerInfoResponse, SpeakRequest, SpeakResponse, Strings, TokenIds, Tool,
    ToolCall, Usage, Voice]
  paceline.proto.inference_pb2_grpc: [Inference, InferenceServicer, InferenceStub,
    add_InferenceServicer_to_server]
  paceline.cluster.client: [AsyncClient, Client, Options, PacelineError, Prompt,
    SpeechOptions, DEFAULT_ADDRESS]
  AsyncClient.__aenter__: []
  AsyncClient.__aexit__: []
  AsyncClient.__init__: [address@0, api_key, tls]
  AsyncClient.close: []
  AsyncClient.generate: [prompt@0, timeout]
  AsyncClient.server_info: [timeout]
  AsyncClient.speak: [text@0, timeout]
  AsyncClient.stream: [prompt@0, timeout]
  Client.__enter__: []
  Client.__exit__: []
  Client.__init__: [address@0, api_key, tls]
  Client.close: []
  Client.generate: [prompt@0, timeout]
  Client.server_info: [timeout]
  Client.speak: [text@0, timeout]
  Client.stream: [prompt@0, timeout]
  Options: [max_tokens, stop, stop_token_ids, ignore_eos, max_drafts, temperature,
    top_k, top_p, min_p, seed, n, logit_bias, repetition_penalty, presence_penalty,
    frequency_penalty, penalize_since_tool_call, logprobs, prompt_logprobs, min_tokens,
    thinking_token_budget, require_tool_call, json_schema, json_object, regex,
    choice, grammar, grammar_from_first_token, cache_salt, include_stop_str_in_output,
    keep_special_tokens, tools, tool_choice, tool_name, parallel_tool_calls, template_kwargs]
  PacelineError.__init__: [code@0, message@1]
  SpeechOptions: [transcript, clip, frames, max_tokens, temperature, top_k, top_p,
    seed, logprobs, codes_only, cache_salt]
