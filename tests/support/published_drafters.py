"""Tiny EAGLE-3 and DSpark drafters, which `speculators` builds, saves and runs.

Its models have only a training pass. Given the drafts as the text that follows, that pass
computes what serving must.
"""

import json
from functools import partial
from unittest.mock import patch

import torch
import transformers

from tests.checkpoints import VOCAB_SIZE, edit_tensors
from tests.support.drafters import BLOCK, DFLASH, MASK, in_bf16, load_target
from tests.support.oracles import import_oracle

SIZES = {key: value for key, value in DFLASH.items() if key != "sliding_window"}
KEPT_TOKENS = 150


def speculators(module):
    return import_oracle(f"speculators.{module}", absent=["speculators.train.data"])


class _Oracle:
    def _build(self, target, folder, model_class, **settings):
        torch.manual_seed(3)
        self.target, configs = load_target(target), speculators("config")
        proposal = speculators("proposals.greedy").GreedyTokenProposalConfig()
        verifier = configs.VerifierConfig(name_or_path=None, architectures=[])
        settings["speculators_config"] = configs.SpeculatorsConfig(
            algorithm="any",
            proposal_methods=[proposal],
            default_proposal_method="greedy",
            verifier=verifier,
        )
        config = model_class.config_class(**settings)
        config.transformer_layer_config._attn_implementation = "sdpa"  # noqa: SLF001
        self.model = model = model_class(config)
        for weight in model.parameters():
            weight.data.normal_(0, 0.15)
        in_bf16(model)
        self.ids = torch.randperm(VOCAB_SIZE)[: model.draft_vocab_size].sort().values
        if model.use_draft_vocab:
            model.d2t[:], model.t2d[self.ids] = self.ids - torch.arange(len(self.ids)), True
        model.bfloat16().save_pretrained(folder)
        # The round trip through bf16 has rounded its frequencies.
        model.float().rotary_emb = type(model.rotary_emb)(model.rotary_emb.config)

    def _borrow_embedding(self):
        self.model.embed_tokens.weight.data = self.target.model.embed_tokens.weight.data

    def _features(self, tokens, ids):
        """The inputs of those layers. The last layer's output is taken before the final norm."""
        inputs, model = [], self.target.model
        hooks = [
            each.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
            for each in (*model.layers, model.norm)
        ]
        model(torch.tensor([tokens]))
        for hook in hooks:
            hook.remove()
        return torch.cat([inputs[i] for i in ids], -1)

    def _by_target_ids(self, logits):
        return torch.full((len(logits), VOCAB_SIZE), -torch.inf).index_copy_(1, self.ids, logits)


def _rewrite_config(folder, **extra):
    """With the layers' settings at the top, as the first authors have them."""
    layers = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    (folder / "config.json").write_text(json.dumps(layers | extra))


class Eagle3Oracle(_Oracle):
    TAPS = (0, 1, 2)

    def __init__(self, target, folder, layout):
        llama, qwen = (
            partial(each, **SIZES | {"num_hidden_layers": layers})
            for each, layers in ((transformers.LlamaConfig, 1), (transformers.Qwen3Config, 2))
        )
        normed = layout == "normed"
        self._build(
            target,
            folder,
            speculators("models.eagle3").Eagle3DraftModel,
            transformer_layer_config=qwen() if normed else llama(),
            draft_vocab_size=VOCAB_SIZE if normed else KEPT_TOKENS,
            eagle_aux_hidden_state_layer_ids=list(self.TAPS),
            norm_before_residual=layout == "speculators",
            norm_before_fc=layout == "speculators",
            fc_norm=normed,
            norm_output=normed,
        )
        self.model.fc.register_forward_hook(lambda *call: call[2].half().float())  # as it is cached
        if layout == "original":
            self._borrow_embedding()
            edit_tensors(folder, self._as_first_published)
            outputs = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.TAPS]}
            _rewrite_config(folder, draft_vocab_size=KEPT_TOKENS, eagle_config=outputs)

    @staticmethod
    def _as_first_published(tensors):
        del tensors["embed_tokens.weight"]
        for name in list(tensors):
            tensors[name.replace("layers.0.", "midlayer.")] = tensors.pop(name)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """For the first draft, and the one after each of `drafts`."""
        rows, ids = [], torch.tensor([[*tokens[1:], *drafts]])
        features = self._features(tokens[:-1], self.TAPS)
        features = torch.nn.functional.pad(features, (0, 0, 0, len(drafts)))
        hook = self.model.lm_head.register_forward_hook(
            lambda *call: rows.append(call[2][0, len(tokens) - 2])
        )
        self.model(features, ids, torch.zeros_like(ids), ttt_steps=len(drafts) + 1)
        hook.remove()
        return self._by_target_ids(torch.stack(rows))


class DsparkOracle(_Oracle):
    TAPS = (1, 2)

    def __init__(self, target, folder, layout):
        own = {"block_size": BLOCK, "mask_token_id": MASK, "markov_rank": 8}
        self._build(
            target,
            folder,
            speculators("models.dspark").DSparkDraftModel,
            transformer_layer_config=transformers.Qwen3Config(**SIZES),
            draft_vocab_size=KEPT_TOKENS if layout == "speculators" else VOCAB_SIZE,
            aux_hidden_state_layer_ids=list(self.TAPS),
            **own,
        )
        if layout == "speculators":
            self._borrow_embedding()
            return
        tables = {f"{name}.weight" for name in ("embed_tokens", "lm_head")}
        tables = {name: self.model.get_parameter(name).data.bfloat16() for name in tables}
        edit_tensors(folder, lambda tensors: tensors.update(tables))
        outputs = [tap - 1 for tap in self.TAPS]
        _rewrite_config(folder, architectures=["Qwen3DSparkModel"], target_layer_ids=outputs, **own)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """As Eagle3Oracle's. `odds` is then its confidence in each."""
        ids = torch.tensor([[*tokens, *drafts, *[0] * BLOCK]])
        features = self._features(ids[0].tolist(), self.TAPS)
        is_anchor = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None].float()
        last = features[..., : self.model.hidden_size]
        core = speculators("models.dspark.core")
        with patch.object(core, "compute_metrics", return_value=(None, None)) as scored:
            self.model(features, ids, is_anchor, last, torch.zeros_like(ids), max_anchors=1)
        logits, _, odds, *_ = scored.call_args.args
        self.odds = odds[0, : len(drafts) + 1]
        return self._by_target_ids(logits[0, : len(drafts) + 1])
