import asyncio

import pytest

from paceline.cluster.planning.model_source import describe_model
from paceline.router.core.errors import InvalidRequest
from paceline.router.input import grammar_gate
from tests.checkpoints import VOCAB_SIZE


def test_a_grammar_over_its_time_is_refused_and_its_process_ended(granite, monkeypatch):
    monkeypatch.setattr(grammar_gate, "COMPILE_SECONDS", 0)
    model = describe_model("", granite, VOCAB_SIZE)

    async def try_it():
        gate = grammar_gate.GrammarGate(model)
        with pytest.raises(InvalidRequest, match="regex does not compile: it took more than 0"):
            await gate.let_in("regex", "start: /(a|b)*a(a|b){900}/")
        return gate._trials.returncode

    assert asyncio.run(try_it()) == -9
