"""A text sampler with no model behind it."""

import torch

from paceline.cluster.requests import make_request
from paceline.common.grammars import GrammarCompiler
from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import Admission
from paceline.router.frontend.input.validation import Validator
from paceline.worker.sampling.rule import SampleOrder
from paceline.worker.sampling.sampler import TextSampler
from tests.checkpoints import VOCAB_SIZE
from tests.support.sampling_oracle import Oracle


class Bench:
    def __init__(self, model):
        self.model, self.backend = model, CpuBackend(1)
        self.validator = Validator(model, Limits(block_rows=16, kv_blocks=64, max_model_len=512))
        self.grammars, self.oracle = GrammarCompiler(model), Oracle(model)
        self.sampler = TextSampler(self.backend, model, self.grammars)

    def admit(self, prompt, reply=(), slot=0, **options):
        request = self.validator.validate(make_request(prompt, {"temperature": 0, **options}))
        tokens = [*request.prompt, *reply]
        self.sampler.admit(Admission(slot=slot, tokens=tokens, parameters=request.parameters))
        return request

    def sample(self, *favourites, drafts=()):
        """Every row prefers `favourites`, in that order, and then the lowest id from 2."""
        logits = torch.zeros(1 + len(drafts), VOCAB_SIZE)
        logits[:, :2] = -9
        logits[:, favourites] = torch.arange(len(favourites), 0.0, -1)
        return self.sampler.launch(logits, [SampleOrder(0, drafts=drafts)]).commit()[0]

    def reply(self, length, *favourites):
        return [token for _ in range(length) for token in self.sample(*favourites).tokens]

    def encode(self, text):
        return self.validator.tokenizer.encode(text)
