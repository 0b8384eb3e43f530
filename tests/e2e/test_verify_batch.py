"""`paceline verify RESULTS --requests REQUESTS`, on what run-batch's own code writes."""

import asyncio
import json
import os
from copy import deepcopy
from datetime import datetime
from itertools import starmap

import pytest
from typer.testing import CliRunner

from paceline.cluster.cli.app import app
from paceline.cluster.cli.batch.command import send_all
from paceline.cluster.cli.batch.lines import read_lines
from paceline.cluster.cli.batch.repeatability import dated, seeded
from paceline.cluster.cli.http_connections import Connections
from paceline.cluster.cli.text_input import FileLine
from tests.checkpoints import CHAT_TEMPLATE
from tests.support.chats import HELLO
from tests.support.clusters import running_cluster

DAY = "2001-02-03"
IDS = {"return_token_ids": True, "ignore_eos": True}
BODIES = {
    "chat": ("/v1/chat/completions", {"messages": HELLO, "n": 2, "max_tokens": 12, **IDS}),
    "list": ("/v1/completions", {"prompt": ["The dog", "A fox"], "n": 2, **IDS}),
    "seeded": ("/v1/completions", {"prompt": [[5], [6]], "n": 2, "seed": 7, **IDS}),
    "response": ("/v1/responses", {"input": "Hi", "max_output_tokens": 12, **IDS}),
    "message": ("/v1/messages", {"system": "Be", "messages": HELLO, "max_tokens": 999, **IDS}),
    "tokens": ("/tokenize", {"prompt": "Hi"}),
    "error": ("/v1/completions", {"prompt": "Hi", "temperature": -1}),
}
REQUESTS = [{"custom_id": name, "url": url, "body": body} for name, (url, body) in BODIES.items()]
ALL_VERIFIED = "12 verified, 0 failed, 0 refused, 2 skipped\n"


@pytest.fixture(scope="module")
def server(granite):
    template = "{{ strftime_now('%F') }}" + CHAT_TEMPLATE
    with running_cluster(granite, chat_template=template, max_model_len=64, max_waiting=4) as it:
        yield it


@pytest.fixture(scope="module")
def written(server):
    texts = starmap(FileLine, enumerate(map(json.dumps, REQUESTS), 1))
    lines, results = (dated(seeded(line, None), DAY) for line in read_lines(texts, "run")), []

    async def send():
        async with Connections(server.url) as connections:
            await send_all(connections.post, lines, 1, results.append)

    asyncio.run(send())
    return {result["custom_id"]: result for result in map(json.loads, results)}


@pytest.fixture
def results(written):
    return deepcopy(written)


@pytest.fixture
def verify(server, tmp_path):
    def run(results, requests=REQUESTS, *flags, day=None):
        for name, lines in ("out", results), ("in", requests or ()):
            (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        if day:
            os.utime(tmp_path / "out", (datetime.fromisoformat(f"{day}T12").timestamp(),) * 2)
        flags += ("--requests", str(tmp_path / "in")) if requests else ()
        return CliRunner().invoke(
            app, ["verify", str(tmp_path / "out"), "--url", server.url, *flags]
        )

    return run


def reply(results, name):
    return results[name]["response"]["body"]


def doubted(outcome):
    fine = ": verified by ", ": skipped: "
    return [line for line in outcome.stdout.splitlines() if not any(each in line for each in fine)]


def test_every_choice_of_every_route_verifies_in_any_order(verify, results):
    outcome = verify(results.values())
    assert (outcome.exit_code, outcome.stderr) == (0, ALL_VERIFIED)
    rewritten = [dict(reversed(each.items())) for each in reversed(REQUESTS)]
    assert verify(results.values(), rewritten).stderr == ALL_VERIFIED
    some = verify([results["message"], results["chat"]])
    assert (some.exit_code, some.stderr[:17]) == (0, "5 of the requests")


def test_what_was_changed_is_named(verify, results):
    reply(results, "chat")["choices"].pop()
    reply(results, "list")["choices"][3]["token_ids"][2] ^= 1
    first, second, *_ = reply(results, "seeded")["choices"]
    second |= {"seed": first["seed"], "token_ids": first["token_ids"]}
    del reply(results, "response")["token_ids"]
    reply(results, "message")["token_ids"][5] ^= 1
    outcome = verify([*results.values(), {"id": "cut"}])
    expected = [
        'line 1 ("chat"): refused: its request asks for choices 0 to 1',
        'line 2 ("list"), choice 3: failed: token 2 ',
        'line 3 ("seeded"), choice 1: failed: its seed is not',
        'line 4 ("response"): refused: it has no token_ids; run the batch with "return_token_ids"',
        'line 5 ("message"): failed: token 5 ',
        "line 8: refused: it is not a whole line",
    ]
    assert all(starmap(str.startswith, zip(doubted(outcome), expected, strict=True)))
    assert outcome.exit_code == 1


def test_files_that_do_not_belong_together(verify, results):
    lines = list(results.values())
    assert "give its input too, as --requests" in str(verify(lines, None).exception)
    assert "is run-batch's output; give its input" in str(verify(REQUESTS, lines).exception)
    assert "is a JSON array" in str(verify(lines, [REQUESTS]).exception)
    others = [each | {"custom_id": "other"} for each in REQUESTS]
    assert "does not have its request" in str(verify(lines, others).exception)
    assert "nothing to verify" in str(verify([results["error"]]).exception)
    edited = deepcopy(REQUESTS)
    edited[3]["body"]["input"] = "The quick brown fox"
    (line,) = doubted(verify(lines, edited))
    assert line.startswith('line 4 ("response"): refused: line 4 of')


def test_the_first_releases_results_have_one_seed_and_no_date(verify, results, server):
    for name in "chat", "list", "seeded":
        (url, body), old = BODIES[name], reply(results, name)
        for choice in old["choices"]:
            at, index = divmod(choice["index"], 2)
            alone = {"template_date": DAY} if name == "chat" else {"prompt": body["prompt"][at]}
            made = server.post(url, **body | alone | {"n": 1, "seed": old["seed"] + index}).json()
            choice["token_ids"] = made["choices"][0]["token_ids"]
            del choice["seed"]
    for name in "chat", "response", "message":
        del reply(results, name)["template_date"]
    assert verify(results.values(), day=DAY).stderr == ALL_VERIFIED
    assert verify(results.values(), REQUESTS, "--made-on", DAY).stderr == ALL_VERIFIED
    undated = verify(results.values())
    assert (undated.exit_code, "--made-on" in undated.stderr) == (1, True)
