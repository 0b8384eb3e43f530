"""A system message in the middle of a chat changes nothing before it."""

import pytest

from tests.support.any_template import message, prompts_by_name
from tests.support.features import TOOLS
from tests.support.published_chats import FAMILIES, PublishedChats, needs_templates

pytestmark = needs_templates
OTHERS = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_6", "qwen3_8", "llama3_1"]
OTHERS += ["mistral_v3", "smollm2", "gemma3", "cohere2"]
START = [message("system", "Be brief."), message("user", "Oslo?")]
REMINDER = message("system", "Mind the time.")


@pytest.fixture(scope="module")
def prompts_of(tmp_path_factory):
    return prompts_by_name(tmp_path_factory)


def step(*names):
    calls = [{"id": f"call-{name}", "name": "weather", "arguments": "{}"} for name in names]
    results = [message("tool", f"Rain in {name}", tool_call_id=f"call-{name}") for name in names]
    return [message("assistant", reasoning=f"Think of {names[0]}", tool_calls=calls), *results]


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_earlier_turns_and_the_open_loops_reasoning_stay(tmp_path, prompts_of, name):
    chats = PublishedChats(tmp_path, name) if name in FAMILIES else None

    def prompt(messages):
        if chats:
            return chats.prompt(messages, template_kwargs={"enable_thinking": True})
        return prompts_of(f"trl/{name}").text(messages, TOOLS, enable_thinking=True)

    loop, answer = [*START, *step("Oslo", "Rome")], message("assistant", "Wet.", reasoning="So.")
    for before, after in [
        (loop, []),
        (loop[1:], step("Lima")),
        (loop[:-1], loop[-1:]),
        ([*loop, answer], [message("user", "And?")]),
        ([*loop, answer, message("user", "And?")], []),
    ]:
        plain, reminded = prompt([*before, *after]), prompt([*before, REMINDER, *after])
        earlier = "".join(plain.rpartition(before[-1]["content"])[:2])
        assert earlier
        assert reminded.startswith(earlier)
        assert REMINDER["content"] in reminded[len(earlier) :]
        assert reminded.count("Think of") == plain.count("Think of")
    assert "Also this." in prompt([START[0], message("system", "Also this."), START[1]])


@pytest.mark.parametrize("place", ["after the call", "after the answer"])
def test_qwen_keeps_its_reasoning_where_no_result_comes_first(prompts_of, place):
    call, result = step("Oslo")
    answer = message("assistant", "Wet.", reasoning="So.")
    rest = [REMINDER, result] if place == "after the call" else [result, answer, REMINDER]
    text = prompts_of("trl/qwen3_5_think").text([*START, call, *rest], TOOLS)
    assert text.index("Think of Oslo") < text.index("Rain in Oslo") < text.index("Mind the time.")


def test_a_template_that_shows_it_in_place_is_left_to(prompts_of):
    text = prompts_of("trl/qwen3").text([*START, *step("Oslo"), REMINDER], TOOLS)
    assert "</tool_response><|im_end|>\n<|im_start|>system\nMind the time.<|im_end|>" in text
