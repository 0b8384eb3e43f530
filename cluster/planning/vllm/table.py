"""What each of vLLM's flags comes to, if that needs no more than its name and value."""

from typing import NamedTuple

SHORT = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "asc": "api_server_count",
    "dcp": "decode_context_parallel_size",
    "O": "optimization_level",
}

RENAMED = {
    "port": "http_port",
    "enable_prefix_caching": "prefix_cache",
    "async_scheduling": "run_ahead",
    "ssl_certfile": "tls_cert",
    "ssl_keyfile": "tls_key",
    "shutdown_timeout": "drain_timeout",
    "nnodes": "nodes",
    "node_rank": "node_index",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_waiting",
    "max_num_queued_tokens": "max_waiting_tokens",
}


class Fixed(NamedTuple):
    """A thing that no flag changes here."""

    fact: str
    values: tuple[object, ...] = ()  # that agree with it; if none are listed, any is accepted


_TEXT_ONLY = Fixed("only text is served")
ALWAYS = {
    "enable_expert_parallel": Fixed("the ranks always share out the experts"),
    "trust_remote_code": Fixed("no checkpoint's code is ever needed, or run"),
    "enable_auto_tool_choice": Fixed("tool calls are always read; send tool_choice none for none"),
    "exclude_tools_when_tool_choice_none": Fixed("tool_choice none always hides the tools"),
    "enable_chunked_prefill": Fixed(
        "prompts come in chunks; see --max-num-batched-tokens", (True,)
    ),
    "headless": Fixed("only node 0 ever serves"),
    "kv_cache_dtype": Fixed("KV is always in fp16; use auto", ("auto", "float16")),
    "block_size": Fixed("a block always has 16 tokens", (16,)),
    "pipeline_parallel_size": Fixed("every rank runs all the layers; use --ranks", (1,)),
    "decode_context_parallel_size": Fixed("a sequence's KV is on one rank; use --ranks", (1,)),
    "api_server_count": Fixed("there is one router; run more replicas", (1,)),
    "cpu_offload_gb": Fixed("weights stay on the device; use --quantization or --ranks", (0,)),
    "max_logprobs": Fixed("a request may have up to 20", tuple(range(21))),
    "tokenizer_mode": Fixed("the checkpoint's own tokenizer is used", ("auto", "hf")),
    "config_format": Fixed("config.json is read", ("auto", "hf")),
    "model_impl": Fixed("the layers are Paceline's own", ("auto", "vllm")),
    "runner": Fixed("models only generate", ("auto", "generate")),
    "task": Fixed("models only generate", ("auto", "generate")),
    "chat_template_content_format": Fixed("content is a string", ("auto", "string")),
    "response_role": Fixed("the assistant replies", ("assistant",)),
    "stream_interval": Fixed("tokens are sent as they come", (1,)),
    "allowed_methods": Fixed("--allowed-origins allows every route's method", (["*"],)),
    "allowed_headers": Fixed("--allowed-origins allows every header", (["*"],)),
    "enable_prompt_tokens_details": Fixed("usage always has the cached tokens"),
    "enable_request_id_headers": Fixed("replies always have X-Request-ID"),
    "enable_tokenizer_info_endpoint": Fixed("/tokenizer_info is always served"),
    "disable_fastapi_docs": Fixed("there are no such pages"),
    "disable_uvicorn_access_log": Fixed("there is no access log; see --log-level"),
    "disable_log_stats": Fixed("statistics are in /metrics, and never in the log"),
    "disable_log_requests": Fixed("no prompt is ever logged; see --log-level"),
    "enable_log_requests": Fixed("--log-level info has a line for each, without its text"),
    **dict.fromkeys(
        ["language_model_only", "limit_mm_per_prompt", "skip_mm_profiling"], _TEXT_ONLY
    ),
    **dict.fromkeys(
        ["mm_encoder_tp_mode", "mm_processor_cache_type", "mm_processor_cache_gb"], _TEXT_ONLY
    ),
}

# They choose among vLLM's own ways of doing a thing.
# fmt: off
TUNING = {
    "compilation_config", "optimization_level", "attention_backend", "attention_config",
    "distributed_executor_backend", "all2all_backend", "moe_backend", "kernel_config",
    "cudagraph_capture_sizes", "max_cudagraph_capture_size", "max_seq_len_to_capture",
    "disable_custom_all_reduce", "enable_flashinfer_autotune", "enable_dbo", "swap_space",
    "guided_decoding_backend", "performance_mode", "prefix_caching_hash_algo",
    "safetensors_load_strategy", "model_loader_extra_config", "max_parallel_loading_workers",
    "uvicorn_log_level", "use_tqdm_on_load", "long_prefill_token_threshold", "mamba_cache_mode",
}
# fmt: on

_NODES = "use --nodes, --node-index and --leader"
_LORA = "merge the adapter into the weights, and serve that folder"
_KV = "use --kv-cache-tokens"
INSTEAD = {
    **dict.fromkeys(["enable_lora", "lora_modules", "max_loras", "max_lora_rank"], _LORA),
    **dict.fromkeys(["kv_cache_memory_bytes", "num_gpu_blocks_override"], _KV),
    **dict.fromkeys(["data_parallel_address", "data_parallel_rpc_port"], _NODES),
    **dict.fromkeys(["data_parallel_size_local", "data_parallel_start_rank"], _NODES),
    "kv_transfer_config": "prefill and decode run in one cluster; use replicas behind a gateway",
    "kv_events_config": "no KV events are sent; have the gateway route by prefix",
    "enable_eplb": "experts never move; watch paceline:expert_choices_total, and leave it out",
    "enable_sleep_mode": "stop the server to free its memory",
    "tokenizer": "put the tokenizer's files in the model's folder",
    "tokenizer_revision": "--revision covers the tokenizer too",
    "download_dir": "set HF_HUB_CACHE",
    "hf_token": "set HF_TOKEN",
    "rope_scaling": "use --hf-overrides, with a rope_scaling key",
    "rope_theta": "use --hf-overrides, with a rope_theta key",
    "numa_bind": "use --ranks numa",
    "device_ids": "set CUDA_VISIBLE_DEVICES",
    "grpc": "vLLM's gRPC service is always on --grpc-port",
    "uds": "use --host and --port",
    "root_path": "have the proxy strip the prefix",
    "allow_credentials": "a browser can send the API key in a header, which needs no flag",
    "ssl_ca_certs": "have a proxy check clients' certificates, or use --api-key",
    "structured_outputs_config": "llguidance always enforces them, after any reasoning",
}

_OTHER_SWITCHES = {"trust_remote_code", "headless", "language_model_only", "async_scheduling"}
_OTHER_SWITCHES |= {"exclude_tools_when_tool_choice_none", "skip_mm_profiling", "use_tqdm_on_load"}


def is_switch(name: str) -> bool:
    """Whether it takes no value."""
    return name.startswith(("enable_", "disable_")) or name in _OTHER_SWITCHES
