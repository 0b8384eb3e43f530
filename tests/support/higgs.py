"""A tiny Higgs v3 in its published layout, and its parts in transformers as oracles."""

import importlib
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import soxr
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.models.higgs_audio_v2.modeling_higgs_audio_v2 import HiggsAudioV2Embeddings

from tests.checkpoints import DENSE, SHARED, VOCAB_SIZE, randomise_vectors, write_tokenizer

BOOKS, BOC, EOC = 8, 64, 65
TOKENS = ["tts", "ref_text", "ref_audio", "text", "audio", "emotion:joy"]
BACKBONE = {**SHARED, **DENSE, "vocab_size": VOCAB_SIZE + len(TOKENS)}
TABLE = "tied.embedding.modality_embeddings.0.embedding.weight"
CODEC = "tied.embedding.modality_embeddings.0.model."
RATIOS = [8, 5, 4, 2, 3]


def new_backbone():
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return transformers.Qwen3Model(transformers.Qwen3Config(**BACKBONE, rope_parameters=rope))


def new_codec():
    """Its module imports torchaudio only to resample, for which it gets the library that we use."""

    def resample(wave, *rates):
        return torch.from_numpy(soxr.resample(wave.flatten().numpy(), *rates))[None, None]

    stand_in = ModuleType("torchaudio")
    stand_in.__spec__ = ModuleSpec("torchaudio", None)
    stand_in.functional = SimpleNamespace(resample=resample)
    config = transformers.HiggsAudioV2TokenizerConfig(
        codebook_size=BOC,
        codebook_dim=8,
        target_bandwidths=[1.21],  # eight codebooks of 6 bits, 25 times a second
        acoustic_model_config={
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 64,
            "hidden_size": 16,
            "downsampling_ratios": RATIOS,
            "upsampling_ratios": RATIOS,
        },
        semantic_model_config={
            "hidden_size": 64,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
            "conv_dim": [16] * 7,
        },
    )
    name = "higgs_audio_v2_tokenizer"
    sys.modules["torchaudio"] = stand_in
    try:
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    finally:
        del sys.modules["torchaudio"]
    return module.HiggsAudioV2TokenizerModel(config).eval()


def write_higgs(folder):
    torch.manual_seed(0)
    folder, backbone, codec = Path(folder), new_backbone(), new_codec()
    randomise_vectors(backbone)
    # As initialised, the codebooks are zero and the filters pass almost nothing.
    for name, tensor in codec.state_dict().items():
        if name.endswith((".embed", ".alpha")):
            tensor.uniform_(*((-1, 1) if name.endswith(".embed") else (0.5, 1.5)))
        elif name.endswith(".weight") and tensor.ndim > 1 and "semantic_model" not in name:
            inputs = 2 * len(tensor) if "conv_t1" in name else tensor[0].numel()
            tensor.normal_(0, (0.5 if "acoustic_decoder" in name else 1) * inputs**-0.5)
    tensors = {f"body.{name}": each for name, each in backbone.state_dict().items()}
    tensors["tied.embedding.text_embedding.weight"] = tensors.pop("body.embed_tokens.weight")
    tensors[TABLE] = torch.randn(BOOKS * (EOC + 1), SHARED["hidden_size"]) * 0.1
    tensors = {name: each.bfloat16() for name, each in tensors.items()}
    tensors |= {CODEC + name: each.contiguous() for name, each in codec.state_dict().items()}
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(tensors, folder / "model.safetensors")
    audio = {"encoder_type": "discrete", "num_codebooks": BOOKS, "vocab_size": EOC + 1}
    config = {
        "model_type": "higgs_multimodal_qwen3",
        "text_config": {**BACKBONE, "model_type": "qwen3", "rope_theta": None},
        "audio_token_id": -100,
        "audio_encoder_config": {**audio, "tie_word_embeddings": True},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class HiggsOracle:
    def __init__(self, folder):
        tensors = {k: v.float() for k, v in load_file(folder / "model.safetensors").items()}
        tensors["body.embed_tokens.weight"] = tensors["tied.embedding.text_embedding.weight"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.backbone, self.codec, self.table = new_backbone(), new_codec(), tensors[TABLE]
        for model, prefix in ((self.backbone, "body."), (self.codec, CODEC)):
            own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            model.requires_grad_(False).load_state_dict(own)
        sizes = {"num_codebooks": BOOKS, "codebook_size": EOC + 1, "hidden_size": 96}
        self.fused = HiggsAudioV2Embeddings(SimpleNamespace(**sizes)).requires_grad_(False)
        self.fused.embed_audio_tokens.weight.copy_(self.table)

    def logits(self, *parts):
        """Each part is text, or rows of codes."""
        embedded = [
            self.backbone.embed_tokens(torch.tensor(self.tokenizer.encode(part).ids))
            if isinstance(part, str)
            else self.fused(torch.tensor(part))
            for part in parts
        ]
        hidden = self.backbone(inputs_embeds=torch.cat(embedded)[None]).last_hidden_state[0]
        return (hidden @ self.table.T).view(-1, BOOKS, EOC + 1)

    def waveform(self, frames):
        return self.codec.decode(torch.tensor(frames).T[None]).audio_values.flatten()

    @staticmethod
    def delayed(frames):
        from transformers.models.higgs_audio_v2 import processing_higgs_audio_v2 as processing

        markers = SimpleNamespace(audio_stream_bos_id=BOC, audio_stream_eos_id=EOC)
        delay = processing.HiggsAudioV2Processor.build_delay_pattern
        return delay(markers, torch.tensor(frames).T[None])[0].T.tolist()
