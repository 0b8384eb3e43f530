"""The quicker sandbox against transformers', and what its loops cost."""

import random
import re
from importlib.metadata import distribution

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from paceline.router.frontend.formats import template
from paceline.router.frontend.formats.template import compile_template
from tests.support.published_chats import FAMILIES, needs_templates

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FLAG = "{% set ns = namespace(done=false) %}"


def source_of(family):
    package, _, stem = FAMILIES[family].template.partition("/")
    folder = "chat_templates" if package == "trl" else "templates"
    return distribution(package).locate_file(f"{package}/{folder}/{stem}.jinja").read_text()


def tool_turn(number):
    call = {"id": str(number), "type": "function", "function": {"name": "f", "arguments": {}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"result {number}", "tool_call_id": str(number)},
    ]


def spoken_turn(number):
    return [{"role": role, "content": f"{role} {number}"} for role in ("assistant", "user")]


def chat(turns):
    later = (message for number, turn in enumerate(turns) for message in turn(number))
    return [{"role": "user", "content": "Hi"}, *later]


def ours(source, messages):
    arguments = {"messages": messages, "add_generation_prompt": True, "tools": None}
    return compile_template(source, TOKENS).render(arguments)


def theirs(source, messages):
    options = {"add_generation_prompt": True, **TOKENS}
    return render_jinja_template([messages], chat_template=source, **options)[0][0]


@needs_templates
@pytest.mark.parametrize("family", ["gemma-4", "gemma-4-earlier", "gpt-oss", "glm-4.7"])
def test_a_long_chat_renders_as_under_transformers(family):
    messages = chat(random.Random(family).choices([tool_turn, spoken_turn], k=40))
    source = re.sub(r"strftime_now\(.*?\)", "'today'", source_of(family))
    assert ours(source, messages) == theirs(source, messages)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.done %}{{ i }}{% set ns.done = i == 2 %}{% endif %}",
        "{% if ns.done %}{% else %}{{ i }}{% set ns.done = i == 2 %}{% endif %}",
        "{% if ns.done %}{% elif i == 2 %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        # None of these may leave its loop.
        "{% if not ns.done %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if ns.done %}{{ i }}{% elif i == 2 %}{% set ns.done = true %}{% endif %}",
        "{% if ns.done %}{{ i }}{% endif %}{% set ns.done = i == 2 %}",
        "{% if not loop.first %}{{ i }}{% endif %}",
        "{% if i.real %}{{ i }}{% endif %}",
    ],
)
def test_leaving_an_idle_loop_changes_no_text(body):
    source = f"{FLAG}{{% for i in range(5) %}}{body}{{% endfor %}}"
    assert ours(source, []) == theirs(source, [{}]) != ""


@needs_templates
@pytest.mark.parametrize("family", ["gemma-4", "gemma-4-earlier"])
@pytest.mark.parametrize("turn", [tool_turn, spoken_turn])
def test_gemmas_work_grows_as_its_chat_does(family, turn, monkeypatch):
    sandbox = type(compile_template("", {}).environment)
    lookups, usual = [], sandbox.getattr
    monkeypatch.setattr(sandbox, "getattr", lambda *given: lookups.append(0) or usual(*given))
    counts = []
    for turns in (50, 200):
        ours(source_of(family), chat([turn] * turns))
        counts.append(len(lookups))
        lookups.clear()
    assert counts[1] < 4.1 * counts[0]


def test_nested_loops_can_be_interrupted(monkeypatch):
    passed = []
    monkeypatch.setattr(template, "checkpoint", lambda: passed.append(0))
    ours("{% for a in messages %}{% for b in messages %}.{% endfor %}{% endfor %}", [{}] * 7)
    assert len(passed) == 7


@pytest.mark.parametrize(
    "escape", ["messages[0].__class__.mro()", "messages[0].clear()", "ns.__class__.mro()"]
)
def test_the_sandbox_still_holds(escape):
    with pytest.raises(jinja2.exceptions.SecurityError):
        ours(f"{FLAG}{{{{ {escape} }}}}", [{"role": "user"}])
