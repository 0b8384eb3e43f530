"""`paceline run-batch`, held to the HTTP routes and to its own uninterrupted output."""

import json
import subprocess

import psutil
import pytest

from paceline.cluster.cli.batch.files import opened_output
from paceline.cluster.cli.batch.identity import batch_identity
from paceline.cluster.cli.batch.lines import read_lines
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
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
    "{not json": "not valid JSON",
    "[]": "must be a JSON object",
    '{"url": "/v1/completions"}': "custom_id",
    request("far", "http://localhost/v1/completions"): "must be a path",
    request("route", "/v1/embeddings", input="x"): "not a route",
    request("stream", CHAT, messages=HELLO, stream=True): "cannot stream",
    request("model", CHAT, messages=HELLO, model="other"): "other",
    request("range", CHAT, messages=HELLO, temperature=-1): "temperature",
}
GOOD = [
    request("seeded", CHAT, messages=HELLO, max_tokens=8, seed=3, logprobs=True),
    request("tokens", "/tokenize", prompt="The dog"),
    *[request("response", "/v1/responses", input=LONG, max_output_tokens=16)] * 2,
    *[request("message", "/v1/messages", model="tiny", messages=LONG, max_tokens=8)] * 2,
    *(request(str(n), COMPLETE, prompt="The dog " * 20, max_tokens=60) for n in range(40)),
]
LINES = [GOOD[0], *BAD, *GOOD[1:]]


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
    assert len({each["id"] for each in (first, *rest)}) == len(LINES)
    assert len({each["response"]["body"]["seed"] for each in good[-9:]}) == 9
    for at in 0, -1:
        line, body = json.loads(GOOD[at]), good[at]["response"]["body"]
        served = plain.post(line["url"], **line["body"] | {"seed": body["seed"]}).json()
        assert body["choices"] == served["choices"]


def test_a_killed_run_goes_on_to_the_same_bytes(granite, whole, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n \r\n".join(LINES).encode("utf-16"))
    command = [PACELINE, *arguments(granite, tmp_path, "--max-inflight", "1")]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > len(BAD) + 3)
        children = process.children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(is_gone, children)))
    assert len(output.read_bytes()) < len(whole)
    output.write_bytes(output.read_bytes()[:-9])
    source.write_bytes("\n".join(LINES).encode("utf-8-sig") + b'\n{"custom_id": "caf\xe9"}\n\n')
    assert run(*arguments(granite, tmp_path, "-tp", 2, "--speculate", "off")).returncode == 0
    assert output.read_bytes().startswith(whole)
    assert "not text" in json.loads(output.read_bytes()[len(whole) :])["error"]["message"]


def test_another_runs_output_is_left_as_it_is(granite_copy, whole, tmp_path):
    output = tmp_path / "out.jsonl"

    def assert_kept(cause, lines=LINES, written=whole[:-9], **flags):
        settings = Settings(device="cpu", kv_cache_tokens=4096, served_model_name="tiny", **flags)
        fingerprint = batch_identity(plan_launches(str(granite_copy), settings)[-1], settings)
        output.write_bytes(written)
        with pytest.raises(BadInput, match=cause), opened_output(output) as opened:
            opened.skip_finished(read_lines(lines, fingerprint, settings.seed))
        assert output.read_bytes() == written

    assert_kept("line 2 answers another input", lines=GOOD)
    assert_kept("line 4 answers another input", lines=LINES[:3])
    assert_kept("not as run-batch writes", written=b"notes with no line end")
    for flags in {"seed": 5}, {"quantization": "int8"}, {"chat_template": "{{ messages }}"}:
        assert_kept("another model, settings", **flags)
    with opened_output(output):
        assert_kept("another run is writing")
    weights = next(granite_copy.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    (tmp_path / "in.jsonl").write_text("\n".join(LINES))
    assert_refused(run(*arguments(granite_copy, tmp_path)), "another model, settings")
