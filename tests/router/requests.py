"""Requests, replies and engines as the router's own parts make them, with no ranks."""

from unittest.mock import Mock

from paceline.proto.wire_pb2 import Ready, SamplingParameters
from paceline.router.client import CoreClient, Ticket
from paceline.router.core.engine_core import EngineCore
from paceline.router.core.scheduling.output_stage import output_stage_for
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.generation import Delivery, Generation, Waker
from paceline.router.frontend.output.text_reply import TextReply
from paceline.router.updates import ChoiceStatistics, Times


def make_request(prompt, stop_ids=(), **options):
    parameters = SamplingParameters(options=options, prompt_length=len(prompt))
    return TextRequest(prompt, parameters, stop_ids=frozenset(stop_ids))


def make_engine(launch, report=lambda _: None):
    core = EngineCore(launch, report)
    return core, Engine(CoreClient(launch, core.frontends.connect), launch)


def pretend_ranks(core, architecture=""):
    """The core then takes requests, though it takes no step."""
    tokens = core.limits.kv_blocks * core.limits.block_rows
    core.take_ranks(Ready(ranks=[{"kv_cache_tokens": tokens}], architecture=architecture))


class StagedReply(TextReply):
    """A reply behind the core's output stage, so that it can be fed a step's outcome."""

    def __init__(self, request, tokenizer):
        super().__init__(request, tokenizer)
        self.stage = output_stage_for(request)

    def commit(self, outcome):
        update = self.stage.commit(outcome)
        return self.add(update) if update else 0


def lone_generation(reply, most_unread=None):
    """It has no core, so its counts of cached tokens and drafts are 0."""
    ticket = Mock(Ticket)
    ticket.statistics.return_value = ChoiceStatistics(Times(), 0, 0, {}, 0)
    return Generation([reply], ticket, Delivery(Waker(), "", [reply], most_unread))
