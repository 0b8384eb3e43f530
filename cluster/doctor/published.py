"""The cases of the long proof, which have the widths of published models."""

from collections.abc import Iterator
from dataclasses import replace

from paceline.kernels.interface.formats import BF16, INT4, INT8, MXFP4
from paceline.kernels.interface.gates import GELU, Gate
from paceline.kernels.interface.masks import AttentionMask
from paceline.worker.proof import matrices, mixers, rowwise
from paceline.worker.proof.case import Case, Effort
from paceline.worker.proof.catalogue import Catalogue
from paceline.worker.spec.families.qwen import Qwen3Moe
from paceline.worker.spec.families.qwen3_5 import Qwen35Moe
from paceline.worker.spec.layers import AttentionSpec, LatentSpec, RoutingSpec
from paceline.worker.spec.quantization import WeightPlan
from paceline.worker.spec.rope import RopeSpec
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
_ROPE = RopeSpec(tuple(1e4 ** -(pair / 32) for pair in range(32)), 1.0)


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
        *_other_families(effort),
    ]


def _other_families(effort: Effort) -> Iterator[Case]:
    """Only the kernels that Qwen's lack."""
    rows, context, rope = effort.rows, effort.context, _ROPE
    # gpt-oss-20b, with fewer and narrower experts.
    sliding = AttentionSpec(64, 8, 64, 1, rope, AttentionMask(window=128), sinks="sinks")
    yield mixers.attention(rows, context, sliding)
    yield matrices.add_linear(rows, effort.outputs(2880), 4096, BF16, biased=True)
    clamped = Gate(1.702, limit=1.0, shift=1.0)  # these inputs would never reach its own limit
    yield matrices.experts(rows, 4, 2, 320, 2880, MXFP4, clamped, biased=True)
    # A quarter of MiMo-V2-Flash's heads, and half of Gemma 4's widest.
    yield mixers.attention(rows, context, AttentionSpec(16, 1, 192, 1, rope, value_size=128))
    yield mixers.attention(rows, context, AttentionSpec(8, 1, 512, 1, rope))
    yield matrices.linear(rows, effort.outputs(704), 2816, BF16, GELU)
    yield rowwise.soft_cap(effort.logit_rows, effort.outputs(262144), 30)
    # GLM-4.7-Flash's latents, and DeepSeek-V3's routing.
    yield mixers.latent_attention(rows, context, LatentSpec(20, 768, 512, 192, 256, 1, rope, True))
    yield matrices.linear_heads(rows, 20, 512, 192, BF16)
    grouped = RoutingSpec(8, choice_bias="bias", groups=8, kept_groups=4, scale=2.5)
    yield matrices.route(rows, 256, 7168, grouped, BF16, halves=True)
