import asyncio

import pytest

from paceline.cluster.planning.model_source import describe_model
from paceline.proto.control_pb2 import Launch
from paceline.router.core.errors import InvalidRequest
from paceline.router.input import grammar_gate
from tests.checkpoints import VOCAB_SIZE


def test_a_grammar_over_its_time_is_refused_and_its_process_ended(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(grammar_gate, "COMPILE_SECONDS", 0)
    launch = Launch(model=describe_model("", granite, VOCAB_SIZE), runtime_folder=str(tmp_path))

    async def try_it():
        gate = grammar_gate.GrammarGate(launch)
        with pytest.raises(InvalidRequest, match="regex does not compile: it took more than 0"):
            await gate.let_in("regex", "start: /(a|b)*a(a|b){900}/")
        return gate._trials.returncode

    assert asyncio.run(try_it()) == -9
