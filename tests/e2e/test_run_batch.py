"""`paceline run-batch`, held to the HTTP routes and to its own uninterrupted output."""

import json
import os
import signal
import subprocess
from datetime import datetime
from itertools import starmap

import psutil
import pytest

from paceline.cluster.cli.batch.files import opened_output
from paceline.cluster.cli.batch.lines import read_lines
from paceline.cluster.cli.batch.repeatability import batch_identity, seeded
from paceline.cluster.cli.text_input import BadInput, FileLine
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from tests.checkpoints import CHAT_TEMPLATE
from tests.support.chats import HELLO
from tests.support.clusters import PACELINE, wait_until
from tests.support.commands import assert_refused, run
from tests.support.servers import is_gone

FLAGS = "--threads", "1", "--kv-cache-tokens", "4096", "--served-model-name", "tiny"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LONG = [{"role": "user", "content": "The dog is é\u2028" * 8}]


def request(name, url, **body):
    line = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


BAD = {
    "{not json": "line 2: it is not valid JSON (key must be a string at column 2)",
    request("nan", COMPLETE, prompt=float("nan")): "JSON has no NaN",
    "[]": "must be a JSON object",
    '{"url": "/v1/completions"}': "custom_id",
    request("far", "http://localhost/v1/completions"): "must be a path",
    request("route", "/v1/embeddings", input="x"): "not a route",
    request("stream", CHAT, messages=HELLO, stream=True): "cannot stream",
    request("model", CHAT, messages=HELLO, model="other"): "other",
    request("range", CHAT, messages=HELLO, temperature=-1): "temperature",
    request("absent", CHAT, messages=[{"role": "user"}]): "content",
    request("null", CHAT, messages=[{"role": "user", "content": None}]): "content",
}
GOOD = [
    request("seeded", CHAT, messages=HELLO, max_tokens=8, seed=3, logprobs=True),
    request("tokens", "/tokenize", prompt="The dog"),
    *[request("response", "/v1/responses", input=LONG, max_output_tokens=16)] * 2,
    *[request("message", "/v1/messages", model="tiny", messages=LONG, max_tokens=8)] * 2,
    *(request(name, COMPLETE, prompt=["The dog"] * 2, max_tokens=9) for name in "ab"),
    *(request(str(n), COMPLETE, prompt="The dog " * 20, max_tokens=60) for n in range(40)),
]
LINES = [GOOD[0], *BAD, *GOOD[1:]]


def lines_of(texts, fingerprint=""):
    return read_lines(starmap(FileLine, enumerate(texts, 1)), fingerprint)


def identity(model, **flags):
    settings = Settings(device="cpu", kv_cache_tokens=4096, served_model_name="tiny", **flags)
    return batch_identity(plan_launches(str(model), settings)[-1], settings)


def arguments(model, folder, *more):
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    return "run-batch", *files, "--model", model, *FLAGS, *more


@pytest.fixture(scope="module")
def whole(granite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    (folder / "in.jsonl").write_text("\n".join(LINES))
    result = run(*arguments(granite, folder, "--max-waiting", 2, "--max-inflight", 6))
    assert f"{len(LINES)} lines, {len(BAD)} with an error" in result.stderr, result.stderr
    assert f"{len(LINES)}/{len(LINES)}" in result.stderr
    return (folder / "out.jsonl").read_bytes()


def test_each_line_gets_its_answer_or_its_error_in_order(whole, plain):
    first, *rest = map(json.loads, whole.splitlines())
    bad, good = rest[: len(BAD)], [first, *rest[len(BAD) :]]
    for result, cause in zip(bad, BAD.values(), strict=True):
        assert cause in result["error"]["message"]
    assert [each["custom_id"] for each in good] == [json.loads(each)["custom_id"] for each in GOOD]
    assert (bad[1]["custom_id"], bad[1]["error"]["message"][:7]) == ("nan", "line 3:")
    choices = [choice for each in good[6:8] for choice in each["response"]["body"]["choices"]]
    assert len({each["seed"] for each in choices}) == len({each["text"] for each in choices}) == 4
    assert len({each["id"] for each in (first, *rest)}) == len(LINES)
    assert len({each["response"]["body"]["seed"] for each in good[-9:]}) == 9
    for at in 0, -1:
        line, body = json.loads(GOOD[at]), good[at]["response"]["body"]
        served = plain.post(line["url"], **line["body"] | {"seed": body["seed"]}).json()
        assert body["choices"] == served["choices"]


def test_a_killed_run_goes_on_to_the_same_bytes(granite, whole, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    spaced = [*LINES[: len(BAD) + 1], " ", *LINES[len(BAD) + 1 :]]  # errors name their line
    source.write_bytes("\r\n".join(spaced).encode("utf-16"))
    command = [PACELINE, *arguments(granite, tmp_path, "--max-inflight", "1")]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > len(BAD) + 3)
        children = process.children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(is_gone, children)))
    assert len(output.read_bytes()) < len(whole)
    output.write_bytes(output.read_bytes()[:-9])
    source.write_bytes("\n".join(LINES).encode("utf-8-sig") + b'\n\n{"custom_id": "caf\xe9"}\n\n')
    assert run(*arguments(granite, tmp_path, "-tp", 2, "--speculate", "off")).returncode == 0
    assert output.read_bytes().startswith(whole)
    message = json.loads(output.read_bytes()[len(whole) :])["error"]["message"]
    assert message.startswith(f"line {len(LINES) + 2}: it has bytes that are not text")


def test_another_runs_output_is_left_as_it_is(granite_copy, whole, tmp_path):
    output = tmp_path / "out.jsonl"

    def assert_kept(cause, lines=LINES, written=whole[:-9], **flags):
        output.write_bytes(written)
        with pytest.raises(BadInput, match=cause), opened_output(output) as opened:
            opened.skip_finished(lines_of(lines, identity(granite_copy, **flags)))
        assert output.read_bytes() == written

    assert_kept("line 2 answers another input", lines=GOOD)
    assert_kept("line 4 answers another input", lines=LINES[:3])
    assert_kept("not as run-batch writes", written=b"notes with no line end")
    for flags in {"seed": 5}, {"quantization": "int8"}, {"chat_template": "{{ messages }}"}:
        assert_kept("another model or other settings", **flags)
    with opened_output(output):
        assert_kept("another run is writing")
    (tmp_path / "in.jsonl").write_text("\n".join(LINES))
    (granite_copy / "generation_config.json").write_text('{"eos_token_id": 0, "top_k": 5}')
    assert_refused(run(*arguments(granite_copy, tmp_path)), "add --generation-config none")
    weights = next(granite_copy.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    assert_refused(run(*arguments(granite_copy, tmp_path)), "another model or other settings")


def test_a_line_has_the_id_and_the_seed_that_the_first_release_gave_it():
    chat = request("chat", CHAT, messages=HELLO, n=2, max_tokens=3, return_token_ids=True)
    both = request(
        "list", COMPLETE, prompt=["The dog"] * 2, n=2, max_tokens=3, return_token_ids=True
    )
    first, second = (seeded(line, None) for line in lines_of([chat, both], "run"))
    assert (first.id, first.body["seed"]) == (
        "batch_req_run_95a803e641483761c15f",
        7082700959793050,
    )
    assert second.body["prompt_seeds"][0] == 3243101323803147


def test_an_output_that_names_no_date_has_the_day_it_was_written(tmp_path):
    (line,), path = lines_of(GOOD[:1]), tmp_path / "out.jsonl"
    path.write_bytes(line.answered(200, {"seed": 3}))
    os.utime(path, (datetime(2001, 2, 3, 12).timestamp(),) * 2)
    with opened_output(path) as output:
        assert output.date is None
        assert output.skip_finished(lines_of(GOOD[:2])).custom_id == "tokens"
        assert output.date == "2001-02-03"


def test_a_run_keeps_the_date_of_its_first_lines_and_says_how_to_go_on(granite, tmp_path):
    template = "{{ strftime_now('%F') }}" + CHAT_TEMPLATE
    own = request("own", CHAT, messages=HELLO, max_tokens=1, template_date="1999-12-31")
    short = {"max_tokens": 4, "return_token_ids": True}
    texts = [
        *(own, request("first", "/tokenize", messages=HELLO), own),
        request("tokens", "/tokenize", messages=HELLO),
        request("chat", CHAT, messages=HELLO, **short),
        request("message", "/v1/messages", messages=HELLO, **short),
        request(
            "response", "/v1/responses", input=HELLO, max_output_tokens=4, return_token_ids=True
        ),
        *[request("long", COMPLETE, prompt="The", max_tokens=500, ignore_eos=True)] * 1000,
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(texts))
    begun = zip(
        lines_of(texts[:2], identity(granite, chat_template=template)),
        ["1999-12-31", "2001-02-03"],
        strict=True,
    )
    output.write_bytes(b"".join(line.answered(200, {"template_date": day}) for line, day in begun))
    command = [
        PACELINE,
        *arguments(granite, tmp_path, "--chat-template", template, "--max-inflight", "2"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: output.read_bytes().count(b"\n") >= 7 or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    written = [json.loads(each)["response"]["body"] for each in output.read_text().splitlines()]
    assert f"after {len(written)} of {len(texts)} lines; run the same command again" in said
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert [each["template_date"] for each in written[2:7]] == ["1999-12-31", *["2001-02-03"] * 4]
    assert [each["prompt_token_ids"] for each in written[4:7]] == [written[3]["tokens"]] * 3
