"""Keys that change the arithmetic in some family or engine, each with the values that do not.

A config.json also has keys for training, generation and other senses, so an unknown key cannot be
refused. These can: a family that does not declare one must not drop it.
"""

from collections.abc import Container, Mapping
from typing import Any

_MINIMAX_RESIDUALS = [
    f"layernorm_{part}_{factor}"
    for part in ("full_attention", "linear_attention", "mlp")
    for factor in ("alpha", "beta")
]
_FACTORS = (
    *_MINIMAX_RESIDUALS,
    "attention_value_scale",
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "residual_multiplier",
    "rotary_pct",
)
_ADDITIONS = (
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "index_topk",
    "llama_4_scaling",
    "no_rope_layers",
    "per_layer_config",
    "postnorm",
    "query_pre_attn_scalar",
    "swa_rope_theta",
    "swiglu_limit",
    "use_bidirectional_attention",
)

# Null is always idle too.
OF_ANY_MODEL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(_FACTORS, (1,)),
    **dict.fromkeys(_ADDITIONS, (False, [], {})),
    "hidden_activation": ("silu",),
    "is_causal": (True,),
}
OF_EXPERTS: Mapping[str, tuple[object, ...]] = {
    "n_group": (0, 1),
    "norm_topk_prob": (True,),
    "routed_scaling_factor": (1,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
}
# A drafter's config often keeps its target's keys, which its own layers never read.
OF_DRAFTERS: Mapping[str, tuple[object, ...]] = {
    "attention_value_scale": (1,),
    "logit_scale": (1,),
    "parallel_drafting": (False,),
}


def refuse_foreign_keys(
    raw: Mapping[str, Any], idle: Mapping[str, tuple[object, ...]], declared: Container[str]
) -> None:
    for key, values in idle.items():
        if key not in declared and raw.get(key) not in (None, *values):
            raise ValueError(f"{key} = {raw[key]!r:.80} (this family's layers cannot apply it)")
