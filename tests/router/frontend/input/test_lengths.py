"""What a prompt may be, and the defaults that a checkpoint may give."""

import json

import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.requests import make_request
from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import Limits
from paceline.router.errors import ContextOverflow
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.translation import chat_request
from paceline.router.frontend.formats.escaping import PromptEncoder
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.lengths import Lengths
from paceline.router.frontend.input.validation import Validator

QWENS = {"temperature": 0.75, "top_k": 20, "top_p": 0.5, "max_new_tokens": 33, "do_sample": True}
CHAT = [{"role": "user", "content": "Hi"}]


def validator_for(folder, **flags):
    settings = Settings(device="cpu", max_model_len=100, kv_cache_tokens=512, **flags)
    launch = plan_launches(str(folder), settings)[0]
    return Validator(launch.model, launch.limits)


@pytest.mark.parametrize("prompt", ["🦊" * 70_000, [{"role": "user", "content": "🦊" * 70_000}]])
def test_a_hopeless_prompt_is_an_overflow_and_is_not_tokenised(granite, prompt, monkeypatch):
    validator = validator_for(granite)
    monkeypatch.delattr(Tokenizer, "encode")
    monkeypatch.delattr(PromptEncoder, "encode")
    with pytest.raises(ContextOverflow, match="maximum context length is 100 tokens"):
        validator.validate(make_request(prompt, {}))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 7}, 7),
        ({"truncate_prompt_tokens": -1}, 99),
        ({"truncate_prompt_tokens": -1, "max_tokens": 30}, 70),
    ],
)
def test_truncation_keeps_the_end(granite, options, kept):
    validator, text = validator_for(granite), "one two three, " * 20_000 + "the end"
    request = validator.validate(make_request(text, options))
    assert request.prompt == validator.tokenizer.encode(text)[-kept:]


def test_a_checkpoints_defaults_apply_to_what_is_unset(granite_copy):
    (granite_copy / "generation_config.json").write_text(json.dumps(QWENS))
    validator = validator_for(granite_copy)
    without = validator_for(granite_copy, generation_config="none")

    def picked(request, validator=validator):
        options = validator.validate(request).options
        return options.temperature, options.top_k, options.top_p, options.max_tokens

    def over_http(**fields):
        body = ChatBody.read(json.dumps({"messages": CHAT, **fields}).encode())
        return picked(chat_request(body))

    assert picked(make_request([5], {}), without) == (1, 0, 1, 99)
    assert picked(make_request([5], {})) == over_http(top_k=None) == (0.75, 20, 0.5, 33)
    assert picked(make_request([5], {"top_p": 1, "max_tokens": 50})) == (0.75, 20, 1, 50)
    assert picked(make_request([5], {"top_k": 0})) == (0.75, 0, 0.5, 33)
    assert picked(make_request([5], {"ignore_generation_config": True})) == (1, 0, 1, 33)
    assert (
        over_http(top_k=0, temperature=0) == over_http(top_k=-1, temperature=0) == (0, 0, 0.5, 33)
    )


@pytest.mark.parametrize("config", [{"top_p": 7}, {"top_k": "many"}, {"max_new_tokens": -4}])
def test_a_bad_default_stops_the_start(granite_copy, config):
    (granite_copy / "generation_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--generation-config"):
        validator_for(granite_copy, generation_config="auto")


def test_a_chats_max_tokens_is_lowered_while_ample_room_is_left():
    lengths = Lengths(Limits(block_rows=16, kv_blocks=9999, max_model_len=32768))
    chat = make_request(CHAT, {"max_tokens": 32000})
    assert [lengths.fit_reply(chat, prompt) for prompt in (700, 9000)] == [32000, 23768]
    for request, prompt in (chat, 29000), (make_request([5], {"max_tokens": 32000}), 9000):
        with pytest.raises(ContextOverflow):
            lengths.fit_reply(request, prompt)
