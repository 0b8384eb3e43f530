from paceline.worker.model.attention import Attention
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import make_mlp
from paceline.worker.model.norm import RmsNorm
from paceline.worker.model.recurrent import GatedDelta


class Layer:
    def __init__(self, load: LoadContext, prefix: str, *, recurrent: bool = False) -> None:
        self.mixer_norm = RmsNorm(load, f"{prefix}input_layernorm.weight")
        self.mixer = (
            GatedDelta(load, f"{prefix}linear_attn.")
            if recurrent
            else Attention(load, f"{prefix}self_attn.")
        )
        self.mlp_norm = RmsNorm(load, f"{prefix}post_attention_layernorm.weight")
        self.mlp = make_mlp(load, prefix)
