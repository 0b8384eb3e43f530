"""Each metric's meaning, with its own labels or its buckets."""

GAUGES = {
    "vllm:num_requests_running": ("Sequences that hold a slot.", ""),
    "vllm:num_requests_waiting": ("Sequences that wait for one.", ""),
    "vllm:kv_cache_usage_perc": ("Share of the KV blocks in use, from 0 to 1.", ""),
    "vllm:cache_config_info": ("The KV pool of all the ranks.", "block_size num_gpu_blocks"),
    "paceline:model_info": (
        "What is served.",
        "version revision quantization system_fingerprint weight_version",
    ),
    "paceline:waiting_tokens": ("Prompt tokens of the sequences that have yet to start.", ""),
    "paceline:ready": ("1 while the ranks are warm.", ""),
    "paceline:draining": ("1 once the server is shutting down.", ""),
    "paceline:rank_kv_cache_usage": ("Share of a rank's KV blocks in use.", "rank"),
}

COUNTERS = {
    "vllm:prompt_tokens": ("Prompt tokens admitted.", ""),
    "vllm:prompt_tokens_cached": ("Those that the cache supplied.", ""),
    "vllm:prefix_cache_queries": ("Prompt tokens looked up in the prefix cache.", ""),
    "vllm:prefix_cache_hits": ("Those found there.", ""),
    "vllm:generation_tokens": ("Tokens committed to replies.", ""),
    "vllm:num_preemptions": ("Sequences sent back to wait for blocks.", ""),
    "vllm:request_success": ("Sequences that have ended.", "finished_reason"),
    "vllm:admission_rejections": ("Requests refused.", "reason"),
    "paceline:refusals": ("The same, by the error's code.", "code"),
    "paceline:intake_seconds": ("Finished sequences' time from arrival to the queue.", ""),
    "paceline:sequence_paused_seconds": ("Sequences' time lost to preemptions and restarts.", ""),
    "vllm:spec_decode_num_drafts": ("Verifies with drafts.", ""),
    "vllm:spec_decode_num_draft_tokens": ("Drafts verified.", ""),
    "vllm:spec_decode_num_accepted_tokens": ("Drafts accepted.", ""),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("Drafts accepted, by position.", "position"),
    "paceline:draft_tokens_per_pos": ("Drafts verified, by position.", "position"),
    "paceline:verifies": ("Verifies, by the width chosen.", "width"),
    "paceline:suspended_spans": ("Spans of sequences whose drafts did not pay.", ""),
    "paceline:over_runs": ("Spans launched for an allocation that ended.", ""),
    "paceline:steps": ("Steps run.", "fed"),
    "paceline:step_seconds": ("Time that rank 0 spent in each phase of its steps.", "phase"),
    "paceline:expert_choices": ("Rows routed to a rank's experts, over all layers.", "rank"),
    "paceline:restarts": ("Restarts of the ranks.", "cause"),
    "paceline:paused_seconds": ("Time spent waiting for the ranks to restart.", ""),
}

# vLLM's edges, so that a mixed fleet's histograms can be summed, and finer ones below its gaps'.
# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_GAP = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5,
    5, 7.5, 10, 20, 40, 80,
)
_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_STEP_ROWS = (1, *(8 << power for power in range(12)))

# These all start with "vllm:".
HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {
    "time_to_first_token_seconds": ("Arrival to first token.", _FIRST_TOKEN),
    "inter_token_latency_seconds": ("Between steps that gave a sequence tokens.", _GAP),
    "request_time_per_output_token_seconds": ("A sequence's mean, after the first.", _GAP),
    "e2e_request_latency_seconds": ("Arrival to last token.", _REQUEST),
    "request_queue_time_seconds": ("Arrival to first admission.", _REQUEST),
    "request_prefill_time_seconds": ("First admission to first token.", _REQUEST),
    "request_decode_time_seconds": ("First token to last.", _REQUEST),
    "request_inference_time_seconds": ("First admission to last token.", _REQUEST),
    "request_prompt_tokens": ("Prompt tokens of a finished sequence.", _TOKENS),
    "request_generation_tokens": ("Tokens that it generated.", _TOKENS),
    "iteration_tokens_total": ("Rows committed by one step.", _STEP_ROWS),
}
