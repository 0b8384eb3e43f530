# What the user docs show. Written by tests/support/surface.py; no name may go.
commands:
  paceline: []
  serve: [--ranks, --ranks=$PACELINE_RANKS, --threads, --threads=$PACELINE_THREADS,
    --device, --device=$PACELINE_DEVICE, --device=auto, --device=cpu, --device=cuda,
    --gpu-memory-utilization, --gpu-memory-utilization=$PACELINE_GPU_MEMORY_UTILIZATION,
    --enforce-eager, --enforce-eager=$PACELINE_ENFORCE_EAGER, --load-format, --load-format=$PACELINE_LOAD_FORMAT,
    --load-format=auto, --load-format=dummy, --quantization, --quantization=$PACELINE_QUANTIZATION,
    --quantization=none, --quantization=int8, --quantization=int4, --generation-config,
    --generation-config=$PACELINE_GENERATION_CONFIG, --override-generation-config,
    --override-generation-config=$PACELINE_OVERRIDE_GENERATION_CONFIG, --logprobs-mode,
    --logprobs-mode=$PACELINE_LOGPROBS_MODE, --logprobs-mode=raw_logprobs, --logprobs-mode=processed_logprobs,
    --enable-return-routed-experts, --enable-return-routed-experts=$PACELINE_ENABLE_RETURN_ROUTED_EXPERTS,
    --enable-force-include-usage, --enable-force-include-usage=$PACELINE_ENABLE_FORCE_INCLUDE_USAGE,
    --hf-overrides, --hf-overrides=$PACELINE_HF_OVERRIDES, --chat-template, --chat-template=$PACELINE_CHAT_TEMPLATE,
    --default-chat-template-kwargs, --default-chat-template-kwargs=$PACELINE_DEFAULT_CHAT_TEMPLATE_KWARGS,
    --template-date, --template-date=$PACELINE_TEMPLATE_DATE, --seed, --seed=$PACELINE_SEED,
    --revision, --revision=$PACELINE_REVISION, --download-dir, --download-dir=$PACELINE_DOWNLOAD_DIR,
    --hf-token, --hf-token=$PACELINE_HF_TOKEN, --host, --host=$PACELINE_HOST,
    --grpc-port, --grpc-port=$PACELINE_GRPC_PORT, --http-port, --http-port=$PACELINE_HTTP_PORT,
    --served-model-name, --served-model-name=$PACELINE_SERVED_MODEL_NAME, --other-model-names,
    --other-model-names=$PACELINE_OTHER_MODEL_NAMES, --allowed-origins, --allowed-origins=$PACELINE_ALLOWED_ORIGINS,
    --allowed-hosts, --allowed-hosts=$PACELINE_ALLOWED_HOSTS, --api-key, --api-key=$PACELINE_API_KEY,
    --api-key=$VLLM_API_KEY, --admin-key, --admin-key=$PACELINE_ADMIN_KEY, --enable-training-routes,
    --enable-training-routes=$PACELINE_ENABLE_TRAINING_ROUTES, --tls-cert, --tls-cert=$PACELINE_TLS_CERT,
    --tls-key, --tls-key=$PACELINE_TLS_KEY, --speculate, --speculate=$PACELINE_SPECULATE,
    --speculate=auto, --speculate=off, --speculate=ngram, --speculate=draft, --speculate=mtp,
    --speculate=dflash, --speculate=dspark, --speculate=eagle3, --speculate=self,
    --draft-model, --draft-model=$PACELINE_DRAFT_MODEL, --draft-revision, --draft-revision=$PACELINE_DRAFT_REVISION,
    --max-drafts, --max-drafts=$PACELINE_MAX_DRAFTS, --adaptive-drafts, --no-adaptive-drafts,
    --adaptive-drafts=$PACELINE_ADAPTIVE_DRAFTS, --run-ahead, --no-run-ahead,
    --run-ahead=$PACELINE_RUN_AHEAD, --pace-prefill, --no-pace-prefill, --pace-prefill=$PACELINE_PACE_PREFILL,
    --scheduling-policy, --scheduling-policy=$PACELINE_SCHEDULING_POLICY, --scheduling-policy=fcfs,
    --scheduling-policy=priority, --prefix-cache, --no-prefix-cache, --prefix-cache=$PACELINE_PREFIX_CACHE,
    --suffix-cache, --no-suffix-cache, --suffix-cache=$PACELINE_SUFFIX_CACHE,
    --max-model-len, --max-model-len=$PACELINE_MAX_MODEL_LEN, --max-num-seqs,
    --max-num-seqs=$PACELINE_MAX_NUM_SEQS, --max-num-batched-tokens, --max-num-batched-tokens=$PACELINE_MAX_NUM_BATCHED_TOKENS,
    --kv-cache-tokens, --kv-cache-tokens=$PACELINE_KV_CACHE_TOKENS, --max-waiting,
    --max-waiting=$PACELINE_MAX_WAITING, --max-waiting-tokens, --max-waiting-tokens=$PACELINE_MAX_WAITING_TOKENS,
    --max-num-queued-reqs, --max-num-queued-reqs=$PACELINE_MAX_NUM_QUEUED_REQS,
    --max-num-queued-tokens, --max-num-queued-tokens=$PACELINE_MAX_NUM_QUEUED_TOKENS,
    --max-unread-bytes, --max-unread-bytes=$PACELINE_MAX_UNREAD_BYTES, --nodes,
    --nodes=$PACELINE_NODES, --nodes=$LWS_GROUP_SIZE, --node-index, --node-index=$PACELINE_NODE_INDEX,
    --node-index=$LWS_WORKER_INDEX, --leader, --leader=$PACELINE_LEADER, --leader=$LWS_LEADER_ADDRESS,
    --cluster-secret, --cluster-secret=$PACELINE_CLUSTER_SECRET, --node-timeout,
    --node-timeout=$PACELINE_NODE_TIMEOUT, --start-timeout, --start-timeout=$PACELINE_START_TIMEOUT,
    --step-timeout, --step-timeout=$PACELINE_STEP_TIMEOUT, --max-restarts, --max-restarts=$PACELINE_MAX_RESTARTS,
    --drain-timeout, --drain-timeout=$PACELINE_DRAIN_TIMEOUT, --log-format, --log-format=$PACELINE_LOG_FORMAT,
    --log-format=text, --log-format=json, --log-level, --log-level=$PACELINE_LOG_LEVEL,
    --log-level=info, --log-level=warning, --log-level=error, --api-server-count,
    --async-scheduling, --attention-backend, --block-size, --cpu-offload-gb, --data-parallel-size-local,
    --distributed-executor-backend, --dtype, --enable-auto-tool-choice, --enable-chunked-prefill,
    --enable-eplb, --enable-prefix-caching, --headless, --kv-cache-dtype, --kv-cache-memory-bytes,
    --kv-offloading-size, --language-model-only, --master-addr, --master-port,
    --max-logprobs, --max-lora-rank, --nnodes, --node-rank, --num-gpu-blocks-override,
    --otlp-traces-endpoint, --port, --reasoning-parser, --shutdown-timeout, --speculative-config,
    --ssl-certfile, --ssl-keyfile, --tokenizer, --tool-call-parser, --trust-remote-code,
    -q, -n, -tp, -dp, -ep, -cc, -dcp, -O]
  run-batch: [-i, -o, --model, --max-inflight, --ranks, --threads, --device, --device=auto,
    --device=cpu, --device=cuda, --gpu-memory-utilization, --enforce-eager, --load-format,
    --load-format=auto, --load-format=dummy, --quantization, --quantization=none,
    --quantization=int8, --quantization=int4, --generation-config, --override-generation-config,
    --logprobs-mode, --logprobs-mode=raw_logprobs, --logprobs-mode=processed_logprobs,
    --enable-return-routed-experts, --enable-force-include-usage, --hf-overrides,
    --chat-template, --default-chat-template-kwargs, --template-date, --seed,
    --revision, --download-dir, --hf-token, --served-model-name, --other-model-names,
    --speculate, --speculate=auto, --speculate=off, --speculate=ngram, --speculate=draft,
    --speculate=mtp, --speculate=dflash, --speculate=dspark, --speculate=eagle3,
    --speculate=self, --draft-model, --draft-revision, --max-drafts, --max-drafts=$PACELINE_MAX_DRAFTS,
    --adaptive-drafts, --no-adaptive-drafts, --run-ahead, --no-run-ahead, --pace-prefill,
    --no-pace-prefill, --scheduling-policy, --scheduling-policy=fcfs, --scheduling-policy=priority,
    --prefix-cache, --no-prefix-cache, --suffix-cache, --no-suffix-cache, --max-model-len,
    --max-num-seqs, --max-num-batched-tokens, --kv-cache-tokens, --max-waiting,
    --max-waiting-tokens, --max-num-queued-reqs, --max-num-queued-tokens, --max-unread-bytes,
    --start-timeout, --step-timeout, --max-restarts, --log-format, --log-format=text,
    --log-format=json, --log-level, --log-level=info, --log-level=warning, --log-level=error]
  doctor: [--gpu, --no-proof, --ranks, --threads, --device, --device=auto, --device=cpu,
    --device=cuda, --gpu-memory-utilization, --enforce-eager, --load-format, --load-format=auto,
    --load-format=dummy, --quantization, --quantization=none, --quantization=int8,
    --quantization=int4, --generation-config, --override-generation-config, --logprobs-mode,
    --logprobs-mode=raw_logprobs, --logprobs-mode=processed_logprobs, --enable-return-routed-experts,
    --enable-force-include-usage, --hf-overrides, --chat-template, --default-chat-template-kwargs,
    --template-date, --seed, --revision, --download-dir, --hf-token, --host, --grpc-port,
    --http-port, --served-model-name, --other-model-names, --allowed-origins,
    --allowed-hosts, --api-key, --api-key=$PACELINE_API_KEY, --api-key=$VLLM_API_KEY,
    --admin-key, --admin-key=$PACELINE_ADMIN_KEY, --enable-training-routes, --tls-cert,
    --tls-key, --speculate, --speculate=auto, --speculate=off, --speculate=ngram,
    --speculate=draft, --speculate=mtp, --speculate=dflash, --speculate=dspark,
    --speculate=eagle3, --speculate=self, --draft-model, --draft-revision, --max-drafts,
    --max-drafts=$PACELINE_MAX_DRAFTS, --adaptive-drafts, --no-adaptive-drafts,
    --run-ahead, --no-run-ahead, --pace-prefill, --no-pace-prefill, --scheduling-policy,
    --scheduling-policy=fcfs, --scheduling-policy=priority, --prefix-cache, --no-prefix-cache,
    --suffix-cache, --no-suffix-cache, --max-model-len, --max-num-seqs, --max-num-batched-tokens,
    --kv-cache-tokens, --max-waiting, --max-waiting-tokens, --max-num-queued-reqs,
    --max-num-queued-tokens, --max-unread-bytes, --nodes, --nodes=$LWS_GROUP_SIZE,
    --node-index, --node-index=$LWS_WORKER_INDEX, --leader, --leader=$LWS_LEADER_ADDRESS,
    --cluster-secret, --cluster-secret=$PACELINE_CLUSTER_SECRET, --node-timeout,
    --start-timeout, --step-timeout, --max-restarts, --drain-timeout, --log-format,
    --log-format=text, --log-format=json, --log-level, --log-level=info, --log-level=warning,
    --log-level=error]
  generate: [--address, --api-key, --api-key=$PACELINE_API_KEY, --api-key=$VLLM_API_KEY,
    --tls-ca, --model, --ranks, --device, --device=auto, --device=cpu, --device=cuda,
    --quantization, --quantization=none, --quantization=int8, --quantization=int4,
    --system, --chat, --raw, --max-tokens, --stop, --temperature, --top-p, --seed,
    --json-schema]
  chat: [--address, --api-key, --api-key=$PACELINE_API_KEY, --api-key=$VLLM_API_KEY,
    --tls-ca, --model, --ranks, --device, --device=auto, --device=cpu, --device=cuda,
    --quantization, --quantization=none, --quantization=int8, --quantization=int4,
    --system, --max-tokens, --temperature, --top-p, --seed]
  speak: [-o, --voice, --transcript, --address, --api-key, --api-key=$PACELINE_API_KEY,
    --api-key=$VLLM_API_KEY, --tls-ca, --model, --ranks, --device, --device=auto,
    --device=cpu, --device=cuda, --quantization, --quantization=none, --quantization=int8,
    --quantization=int4, --max-tokens, --temperature, --top-p, --seed]
  verify: [--requests, --made-on, --url, --api-key, --api-key=$PACELINE_API_KEY,
    --api-key=$VLLM_API_KEY, --tls-ca, --model, --ranks, --threads, --device,
    --device=auto, --device=cpu, --device=cuda, --load-format, --load-format=auto,
    --load-format=dummy, --quantization, --quantization=none, --quantization=int8,
    --quantization=int4, --revision, --served-model-name, --max-model-len, --kv-cache-tokens,
    --download-dir, --hf-token, --hf-overrides, --chat-template, --default-chat-template-kwargs,
    --template-date, --generation-config, --override-generation-config, --logprobs-mode,
    --logprobs-mode=raw_logprobs, --logprobs-mode=processed_logprobs]
  bench: [--address, --url, --served-model-name, --model, --chat, --api-key, --api-key=$PACELINE_API_KEY,
    --api-key=$VLLM_API_KEY, --tls-ca, --workload, --exactness, --streams, --requests,
    --prompt-tokens, --max-tokens, --no-ignore-eos, --temperature, --top-p, --json-schema,
    --json]
  LLM: [--ranks, --threads, --device, --gpu-memory-utilization, --enforce-eager,
    --load-format, --quantization, --generation-config, --override-generation-config,
    --logprobs-mode, --enable-return-routed-experts, --enable-force-include-usage,
    --hf-overrides, --chat-template, --default-chat-template-kwargs, --template-date,
    --seed, --revision, --download-dir, --hf-token, --served-model-name, --other-model-names,
    --speculate, --draft-model, --draft-revision, --max-drafts, --adaptive-drafts,
    --run-ahead, --pace-prefill, --scheduling-policy, --prefix-cache, --suffix-cache,
    --max-model-len, --max-num-seqs, --max-num-batched-tokens, --kv-cache-tokens,
    --max-waiting, --max-waiting-tokens, --max-num-queued-reqs, --max-num-queued-tokens,
    --max-unread-bytes, --start-timeout, --step-timeout, --max-restarts, --log-format,
    --log-level]
routes:
  /collective_rpc: [POST]
  /detokenize: [POST]
  /get_weight_version: [GET]
  /health: [GET]
  /is_paused: [GET]
  /live: [GET]
  /metrics: [GET]
  /pause: [POST]
  /reset_prefix_cache: [POST]
  /resume: [POST]
  /tokenize: [POST]
  /tokenizer_info: [GET]
  /update_weights_from_disk: [POST]
  /v1/audio/speech: [POST]
  /v1/chat/completions: [POST]
  /v1/completions: [POST]
  /v1/messages: [POST]
  /v1/messages/count_tokens: [POST]
  /v1/models: [GET]
  /v1/models/NAME: [GET]
  /v1/responses: [POST]
  /v1/verify: [POST]
  /version: [GET]
request fields:
  /v1/chat/completions: [add_generation_prompt, allowed_token_ids, bad_words,
    cache_salt, chat_template_kwargs, choice, clamp_max_tokens, continue_final_message,
    documents, frequency_penalty, grammar, grammar_from_first_token, ignore_eos,
    ignore_generation_config, include_reasoning, include_stop_str_in_output, json_object,
    json_schema, logit_bias, logprobs, logprobs_mode, max_drafts, max_tokens,
    messages, min_p, min_tokens, model, n, parallel_tool_calls, penalize_since_tool_call,
    presence_penalty, priority, prompt_cache_key, prompt_logprobs, reasoning,
    reasoning_effort, regex, repetition_penalty, require_tool_call, response_format,
    return_routed_experts, return_token_ids, return_tokens_as_token_ids, seed,
    skip_special_tokens, stop, stop_token_ids, stream, stream_options, structural_tag,
    structured_outputs, temperature, template_date, thinking, thinking_token_budget,
    tool_choice, tools, top_k, top_logprobs, top_p, truncate_prompt_tokens, usage]
  /v1/completions: [add_special_tokens, allowed_token_ids, bad_words, cache_salt,
    choice, clamp_max_tokens, echo, frequency_penalty, grammar, grammar_from_first_token,
    ignore_eos, ignore_generation_config, include_stop_str_in_output, json_object,
    json_schema, logit_bias, logprobs, logprobs_mode, max_drafts, max_tokens,
    min_p, min_tokens, model, n, penalize_since_tool_call, presence_penalty, priority,
    prompt, prompt_cache_key, prompt_logprobs, prompt_seeds, regex, repetition_penalty,
    require_tool_call, response_format, return_routed_experts, return_token_ids,
    return_tokens_as_token_ids, seed, skip_special_tokens, stop, stop_token_ids,
    stream, stream_options, structural_tag, structured_outputs, temperature, thinking_token_budget,
    top_k, top_p, truncate_prompt_tokens, usage]
  /v1/responses: [add_generation_prompt, allowed_token_ids, background, bad_words,
    cache_salt, chat_template_kwargs, choice, clamp_max_tokens, continue_final_message,
    documents, frequency_penalty, grammar, grammar_from_first_token, ignore_eos,
    ignore_generation_config, include, include_stop_str_in_output, input, instructions,
    json_object, json_schema, logit_bias, max_drafts, max_output_tokens, metadata,
    min_p, min_tokens, model, multi_agent, n, parallel_tool_calls, penalize_since_tool_call,
    presence_penalty, previous_response_id, priority, prompt_cache_key, reasoning,
    regex, repetition_penalty, require_tool_call, return_token_ids, seed, skip_special_tokens,
    stop, stop_token_ids, stream, structural_tag, structured_outputs, temperature,
    template_date, text, thinking_token_budget, tool_choice, tools, top_k, top_logprobs,
    top_p, truncate_prompt_tokens, truncation]
  /v1/messages: [add_generation_prompt, allowed_token_ids, bad_words, cache_salt,
    chat_template_kwargs, choice, clamp_max_tokens, context_management, continue_final_message,
    documents, frequency_penalty, grammar, grammar_from_first_token, ignore_eos,
    ignore_generation_config, include_stop_str_in_output, json_object, json_schema,
    logit_bias, max_drafts, max_tokens, messages, min_p, min_tokens, model, n,
    output_config, output_format, penalize_since_tool_call, presence_penalty,
    priority, prompt_cache_key, regex, repetition_penalty, require_tool_call,
    resumption, return_token_ids, seed, skip_special_tokens, stop, stop_token_ids,
    stream, structural_tag, structured_outputs, system, temperature, template_date,
    thinking, thinking_token_budget, tool_choice, tools, top_k, top_p, truncate_prompt_tokens]
  /v1/messages/count_tokens: [add_generation_prompt, allowed_token_ids, bad_words,
    cache_salt, chat_template_kwargs, choice, clamp_max_tokens, context_management,
    continue_final_message, documents, frequency_penalty, grammar, grammar_from_first_token,
    ignore_eos, ignore_generation_config, include_stop_str_in_output, json_object,
    json_schema, logit_bias, max_drafts, max_tokens, messages, min_p, min_tokens,
    model, n, output_config, output_format, penalize_since_tool_call, presence_penalty,
    priority, prompt_cache_key, regex, repetition_penalty, require_tool_call,
    resumption, return_token_ids, seed, skip_special_tokens, stop, stop_token_ids,
    stream, structural_tag, structured_outputs, system, temperature, template_date,
    thinking, thinking_token_budget, tool_choice, tools, top_k, top_p, truncate_prompt_tokens]
  /v1/verify: [add_special_tokens, allowed_token_ids, api, bad_words, cache_salt,
    choice, clamp_max_tokens, echo, frequency_penalty, grammar, grammar_from_first_token,
    ignore_eos, ignore_generation_config, include_stop_str_in_output, input, json_object,
    json_schema, logit_bias, logprobs, logprobs_mode, max_drafts, max_tokens,
    messages, min_p, min_tokens, model, n, penalize_since_tool_call, presence_penalty,
    priority, prompt, prompt_cache_key, prompt_logprobs, prompt_seeds, regex,
    repetition_penalty, require_tool_call, response_format, return_routed_experts,
    return_token_ids, return_tokens_as_token_ids, seed, skip_special_tokens, stop,
    stop_token_ids, stream, stream_options, structural_tag, structured_outputs,
    system_fingerprint, temperature, thinking_token_budget, token_ids, top_k,
    top_p, truncate_prompt_tokens, usage]
  /v1/audio/speech: [cache_salt, input, max_new_tokens, max_tokens, model, ref_audio,
    ref_codes, ref_text, response_format, seed, speed, stream, stream_format,
    temperature, top_k, top_p, voice]
  /tokenize: [add_generation_prompt, add_special_tokens, chat_template_kwargs,
    continue_final_message, documents, messages, model, parallel_tool_calls, prompt,
    reasoning, reasoning_effort, template_date, thinking, tool_choice, tools]
  /detokenize: [model, tokens]
  /update_weights_from_disk: [model_path, weight_version]
  /collective_rpc: [kwargs, method]
reply fields:
  /v1/chat/completions: [cached_tokens, choices, completion_tokens, content, finish_reason,
    id, index, logprobs, message, metrics, model, object, prompt_tokens, reasoning_tokens,
    role, seed, speculative_decoding, system_fingerprint, usage]
  /v1/completions: [cached_tokens, choices, completion_tokens, finish_reason,
    id, index, logprobs, metrics, model, object, prompt_tokens, reasoning_tokens,
    seed, speculative_decoding, system_fingerprint, text, usage]
  /v1/responses: [annotations, cached_tokens, content, error, id, input_tokens,
    instructions, logprobs, max_output_tokens, metadata, model, object, output,
    output_tokens, parallel_tool_calls, reason, reasoning, reasoning_tokens, role,
    seed, status, store, system_fingerprint, temperature, text, tool_choice, tools,
    top_logprobs, top_p, truncation, type, usage]
  /v1/messages: [cache_read_input_tokens, content, id, input_tokens, model, output_tokens,
    role, seed, stop_reason, stop_sequence, system_fingerprint, text, type, usage]
  /v1/messages/count_tokens: [input_tokens]
  /v1/verify: [first_mismatch, system_fingerprint, verified]
  /tokenize: [count, max_model_len, tokens]
  /detokenize: [prompt]
  /version: [model, quantization, revision, system_fingerprint, version]
  /v1/models: [data, id, max_model_len, object]
  /tokenizer_info: [chat_template]
  /is_paused: [is_paused]
  /get_weight_version: [weight_version]
services:
  grpc.health.v1.Health: [Check(HealthCheckRequest)->HealthCheckResponse, Watch(HealthCheckRequest)->stream.HealthCheckResponse]
  grpc.reflection.v1alpha.ServerReflection: [ServerReflectionInfo(stream.ServerReflectionRequest)->stream.ServerReflectionResponse]
  paceline.v1.Inference: [Generate(GenerateRequest)->GenerateResponse, GenerateStream(GenerateRequest)->stream.GenerateResponse,
    Speak(SpeakRequest)->stream.SpeakResponse, Verify(VerifyRequest)->VerifyResponse,
    ServerInfo(ServerInfoRequest)->ServerInfoResponse]
  vllm.grpc.engine.VllmEngine: [Generate(GenerateRequest)->stream.GenerateResponse,
    HealthCheck(HealthCheckRequest)->HealthCheckResponse, Abort(AbortRequest)->AbortResponse,
    GetModelInfo(GetModelInfoRequest)->GetModelInfoResponse, GetServerInfo(GetServerInfoRequest)->GetServerInfoResponse,
    GetLoads(GetLoadsRequest)->GetLoadsResponse, GetTokenizer(GetTokenizerRequest)->stream.GetTokenizerChunk]
messages:
  FinishReason: [FINISH_REASON_UNSPECIFIED=0, FINISH_REASON_STOP=1, FINISH_REASON_LENGTH=2,
    FINISH_REASON_TOOL_CALLS=3, FINISH_REASON_ABORT=50]
  GenerateRequest: ['text=1:string:oneof(prompt)', 'chat=2:Chat:oneof(prompt)',
    'token_ids=3:TokenIds:oneof(prompt)', 'max_tokens=4:uint32:optional', 'stop=5:string:repeated',
    'stop_token_ids=6:uint32:repeated', 'ignore_eos=7:bool', 'max_drafts=8:uint32:optional',
    'temperature=9:float:optional', 'top_k=10:uint32:optional', 'top_p=11:float:optional',
    'min_p=12:float:optional', 'seed=13:int64:optional', 'n=14:uint32:optional',
    'logit_bias=15:GenerateRequest.LogitBiasEntry:repeated', 'repetition_penalty=16:float:optional',
    'presence_penalty=17:float:optional', 'frequency_penalty=18:float:optional',
    'penalize_since_tool_call=19:bool', 'logprobs=20:uint32:optional', 'prompt_logprobs=21:uint32:optional',
    'min_tokens=22:uint32', 'thinking_token_budget=23:uint32:optional', 'require_tool_call=24:bool',
    'json_schema=25:string:oneof(structured_output)', 'json_object=26:bool:oneof(structured_output)',
    'regex=27:string:oneof(structured_output)', 'choice=28:Strings:oneof(structured_output)',
    'grammar=29:string:oneof(structured_output)', 'structural_tag=35:string:oneof(structured_output)',
    'grammar_from_first_token=30:bool', 'strict_schema=34:bool:optional', 'cache_salt=31:string',
    'prompt_cache_key=44:string', 'include_stop_str_in_output=32:bool', 'keep_special_tokens=33:bool',
    'allowed_token_ids=40:uint32:repeated', 'bad_words=45:string:repeated', 'clamp_max_tokens=46:bool',
    'truncate_prompt_tokens=41:int32:optional', 'ignore_generation_config=42:bool',
    'priority=43:int64', 'return_routed_experts=60:bool', 'logprobs_mode=61:string']
  GenerateRequest.LogitBiasEntry: ['key=1:uint32', 'value=2:float']
  Strings: ['values=1:string:repeated']
  Chat: ['messages=1:ChatMessage:repeated', 'tools=2:Tool:repeated', 'tool_choice=3:string',
    'tool_name=4:string', 'parallel_tool_calls=5:bool:optional', 'template_kwargs=6:string',
    'continue_final_message=7:bool']
  ChatMessage: ['role=1:string', 'content=2:string', 'name=3:string', 'reasoning=4:string',
    'tool_calls=5:ToolCall:repeated', 'tool_call_id=6:string']
  Tool: ['name=1:string', 'description=2:string', 'parameters=3:string', 'strict=4:bool']
  ToolCall: ['index=1:uint32', 'id=2:string', 'name=3:string', 'arguments=4:string']
  TokenIds: ['ids=1:uint32:repeated']
  GenerateResponse: ['choices=1:Choice:repeated', 'usage=2:Usage', 'seed=3:int64:optional',
    'prompt_logprobs=4:Logprobs:repeated', 'system_fingerprint=5:string', 'template_date=6:string']
  VerifyRequest: ['request=1:GenerateRequest', 'token_ids=2:uint32:repeated',
    'system_fingerprint=3:string']
  VerifyResponse: ['verified=1:bool', 'first_mismatch=2:uint32:optional', 'system_fingerprint=3:string']
  Choice: ['index=1:uint32', 'text=2:string', 'token_ids=3:uint32:repeated', 'finish_reason=4:FinishReason',
    'logprobs=5:Logprobs:repeated', 'reasoning=6:string', 'tool_calls=7:ToolCall:repeated',
    'stop_string=8:string:oneof(matched_stop)', 'stop_token_id=9:uint32:oneof(matched_stop)',
    'seed=10:int64:optional', 'weight_changes=50:WeightChange:repeated', 'routed_experts=60:bytes']
  Logprobs: ['token_id=1:uint32', 'logprob=2:float', 'top_ids=3:uint32:repeated',
    'top_logprobs=4:float:repeated']
  WeightChange: ['token_index=1:uint32', 'system_fingerprint=2:string']
  Usage: ['prompt_tokens=1:uint32', 'completion_tokens=2:uint32', 'reasoning_tokens=6:uint32',
    'cached_tokens=3:uint32', 'draft_tokens=4:uint32', 'accepted_draft_tokens=5:uint32',
    'steps_by_accepted_drafts=7:uint32:repeated']
  SpeakRequest: ['text=1:string', 'voice=2:Voice', 'max_tokens=3:uint32:optional',
    'temperature=4:float:optional', 'top_k=5:uint32', 'top_p=6:float:optional',
    'seed=7:int64:optional', 'logprobs=8:bool', 'codes_only=9:bool', 'cache_salt=10:string']
  Voice: ['transcript=1:string', 'clip=2:bytes', 'frames=3:Codes:repeated']
  Codes: ['codes=1:uint32:repeated', 'logprobs=2:float:repeated']
  SpeakResponse: ['rows=1:Codes:repeated', 'frames=2:Codes:repeated', 'audio=3:bytes',
    'sample_rate=4:uint32', 'seed=5:int64:optional', 'system_fingerprint=8:string',
    'finish_reason=6:FinishReason', 'usage=7:Usage']
  ServerInfoRequest: []
  ServerInfoResponse: ['model=1:string', 'version=2:string', 'vocab_size=3:uint32',
    'max_model_len=4:uint32', 'max_drafts=5:uint32', 'ranks=6:RankInfo:repeated',
    'quantization=7:string', 'revision=8:string', 'system_fingerprint=9:string']
  RankInfo: ['backend=1:string', 'weight_bytes=2:uint64', 'kv_cache_tokens=3:uint32']
metrics:
  vllm:num_requests_running: [gauge, engine, model_name]
  vllm:num_requests_waiting: [gauge, engine, model_name]
  vllm:kv_cache_usage_perc: [gauge, engine, model_name]
  vllm:cache_config_info: [gauge, block_size, engine, model_name, num_gpu_blocks]
  paceline:model_info: [gauge, engine, model_name, quantization, revision, system_fingerprint,
    version, weight_version]
  paceline:waiting_tokens: [gauge, engine, model_name]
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
  paceline:refusals: [counter, code, engine, model_name]
  paceline:sequence_paused_seconds: [counter, engine, model_name]
  paceline:intake_seconds: [counter, engine, model_name]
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
    cache, secrets, serveWithoutKey, extraVolumes, extraVolumeMounts, startupSeconds,
    preStopSeconds, drainSeconds, rollout, service, networkPolicy, disruptionBudget,
    podMonitor, prometheusRule, dashboard, autoscaling, inferencePool, podLabels,
    podAnnotations, nodeSelector, tolerations, affinity, runtimeClassName, priorityClassName,
    serviceAccountName]
  values.image: [repository, tag, pullPolicy, pullSecrets]
  values.resources: [requests]
  values.cache: [existingClaim, size, storageClass, accessMode]
  values.secrets: [apiKey, adminKey, hubToken, cluster, tls]
  values.secrets.apiKey: [name, key]
  values.secrets.adminKey: [name, key]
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
  values.inferencePool: [enabled, picker, pickerPort]
python:
  paceline.proto.inference_pb2: [GenerateRequest, Strings, Chat, ChatMessage,
    Tool, ToolCall, TokenIds, GenerateResponse, VerifyRequest, VerifyResponse,
    Choice, Logprobs, WeightChange, Usage, SpeakRequest, Voice, Codes, SpeakResponse,
    ServerInfoRequest, ServerInfoResponse, RankInfo, FinishReason, FINISH_REASON_UNSPECIFIED,
    FINISH_REASON_STOP, FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS, FINISH_REASON_ABORT]
  paceline.proto.inference_pb2_grpc: [InferenceStub]
  paceline: [LLM, CompletionOutput, PromptType, RequestOutput, SamplingParams,
    StructuredOutputsParams, TextPrompt, TokensPrompt, __version__]
  LLM.__enter__: []
  LLM.__exit__: []
  LLM.__init__: [model@0]
  LLM.chat: [messages@0, sampling_params@1, use_tqdm@2, priority, add_generation_prompt,
    continue_final_message, tools, chat_template_kwargs, tokenization_kwargs]
  LLM.close: []
  LLM.generate: [prompts@0, sampling_params@1, use_tqdm, priority, tokenization_kwargs]
  LLM.get_default_sampling_params: []
  LLM.get_tokenizer: []
  CompletionOutput: [index, text, token_ids, cumulative_logprob, logprobs, finish_reason,
    stop_reason, routed_experts, message, seed]
  RequestOutput: [request_id, prompt, prompt_token_ids, prompt_logprobs, outputs,
    num_cached_tokens, seed, system_fingerprint, finished, template_date, metrics]
  SamplingParams: [n, max_tokens, min_tokens, temperature, top_p, top_k, min_p,
    seed, presence_penalty, frequency_penalty, repetition_penalty, logit_bias,
    allowed_token_ids, bad_words, truncate_prompt_tokens, stop, stop_token_ids,
    ignore_eos, include_stop_str_in_output, logprobs, prompt_logprobs, detokenize,
    skip_special_tokens, spaces_between_special_tokens, structured_outputs, thinking_token_budget,
    max_drafts, logprobs_mode, return_routed_experts, output_kind, flat_logprobs,
    skip_clone]
  StructuredOutputsParams: [json, regex, choice, grammar, json_object, structural_tag,
    disable_any_whitespace, whitespace_pattern, disable_additional_properties]
  TextPrompt: [prompt, cache_salt]
  TokensPrompt: [prompt_token_ids, prompt, cache_salt]
  paceline.inputs: [PromptType, TextPrompt, TokensPrompt]
  paceline.logprobs: [Logprob, PromptLogprobs, SampleLogprobs]
  Logprob: [logprob, rank, decoded_token]
  paceline.outputs: [CompletionOutput, RequestOutput, RequestStateStats]
  RequestStateStats: [num_generation_tokens, arrival_time, queued_ts, scheduled_ts,
    first_token_ts, last_token_ts, first_token_latency]
  paceline.sampling_params: [RequestOutputKind, SamplingParams, StructuredOutputsParams]
  paceline.cluster.client: [AsyncClient, Client, Options, PacelineError, Prompt,
    SpeechOptions]
  AsyncClient.__aenter__: []
  AsyncClient.__aexit__: []
  AsyncClient.__init__: [address@0, api_key, tls]
  AsyncClient.close: []
  AsyncClient.generate: [prompt@0, timeout]
  AsyncClient.server_info: [timeout]
  AsyncClient.speak: [text@0, timeout]
  AsyncClient.stream: [prompt@0, timeout]
  AsyncClient.verify: [prompt@0, token_ids@1, system_fingerprint, timeout]
  Client.__enter__: []
  Client.__exit__: []
  Client.__init__: [address@0, api_key, tls]
  Client.close: []
  Client.generate: [prompt@0, timeout]
  Client.server_info: [timeout]
  Client.speak: [text@0, timeout]
  Client.stream: [prompt@0, timeout]
  Client.verify: [prompt@0, token_ids@1, system_fingerprint, timeout]
  Options: [max_tokens, stop, stop_token_ids, ignore_eos, max_drafts, temperature,
    top_k, top_p, min_p, seed, n, logit_bias, repetition_penalty, presence_penalty,
    frequency_penalty, penalize_since_tool_call, logprobs, prompt_logprobs, logprobs_mode,
    return_routed_experts, min_tokens, thinking_token_budget, require_tool_call,
    json_schema, strict_schema, json_object, regex, choice, grammar, structural_tag,
    grammar_from_first_token, cache_salt, prompt_cache_key, priority, include_stop_str_in_output,
    keep_special_tokens, allowed_token_ids, bad_words, clamp_max_tokens, truncate_prompt_tokens,
    ignore_generation_config, tools, tool_choice, tool_name, parallel_tool_calls,
    template_kwargs, continue_final_message]
  PacelineError.__init__: [code@0, message@1]
  SpeechOptions: [transcript, clip, frames, max_tokens, temperature, top_k, top_p,
    seed, logprobs, codes_only, cache_salt]
