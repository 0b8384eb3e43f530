"""The cases of the long proof, which have the widths of two published models."""

from dataclasses import replace

from paceline.kernels.interface.formats import INT4, INT8
from paceline.worker.proof.case import Case, Effort
from paceline.worker.proof.catalogue import Catalogue
from paceline.worker.spec.families.qwen import Qwen3Moe
from paceline.worker.spec.families.qwen3_5 import Qwen35Moe
from paceline.worker.spec.quantization import WeightPlan
from paceline.worker.spec.stored.floats import BlockFp8, ModelOpt, Mxfp4

# Of each, only enough layers to have every kind.
QWEN3_30B = Qwen3Moe.model_validate(
    {
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 1,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    }
).describe()
QWEN35_35B = Qwen35Moe.model_validate(
    {
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
).describe()
_FP8 = WeightPlan(BlockFp8(quant_method="fp8", weight_block_size=(128, 128)))
_FP4 = Mxfp4(quant_method="mxfp4"), ModelOpt(quant_method="modelopt", quant_algo="NVFP4")
_MULTIPLYING = "linear", "add_linear", "route", "experts"


def published_cases(effort: Effort, *, half: bool = False) -> list[Case]:
    """Those for a backend in bf16, or with `half` the few more that fp16 needs."""
    if half:
        moe = Catalogue(QWEN3_30B, effort, half=True)
        return [*moe.mixers(), *moe.mlps()]
    hybrid, fp8 = Catalogue(QWEN35_35B, effort), Catalogue(replace(QWEN3_30B, weights=_FP8), effort)
    # A GPU compiles several kernels for each matrix, so those that add only a shape are left out.
    hybrids_own = [
        case
        for case in (*hybrid.mixers(), *hybrid.mlps())
        if case.kernel not in _MULTIPLYING or "gated" in case.detail
    ]
    return [
        *Catalogue(QWEN3_30B, effort).all(),
        *hybrids_own,
        *Catalogue(QWEN3_30B.rounded(INT8), effort).all(),
        *fp8.mixers(),
        *fp8.mlps(),
        *Catalogue(QWEN3_30B.rounded(INT4), effort).all(),
        *(
            case
            for kind in _FP4
            for case in Catalogue(replace(QWEN3_30B, weights=WeightPlan(kind)), effort).mlps()
        ),
    ]
