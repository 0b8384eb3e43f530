"""`paceline bench --url`, on Paceline and on a server with only OpenAI's own fields."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from paceline.cluster.cli.app import app
from paceline.cluster.cli.http_connections import ServerError
from paceline.cluster.cli.text_input import BadInput
from tests.support.chats import HELLO
from tests.support.commands import assert_refused, run

STANDARD = {"model", "messages", "stream", "stream_options", "max_tokens", "temperature"}


class ChatsOnly(BaseHTTPRequestHandler):
    """Sends two chunks for five tokens. Its other models each have a flaw."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "first"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.headers["authorization"] != "Bearer key":
            return self.answer(401, '{"error": {"message": "who?"}}')
        if self.path != "/v1/chat/completions":
            return self.answer(404, "<h1>Not\nfound</h1>")
        if not body.keys() <= STANDARD:
            return self.answer(400, '{"error": {"message": "unrecognized argument"}}')
        deltas = {"role": "assistant"}, {"content": "a\u2028"}, {"content": "b"}
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks += {
            "first": [{"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}],
            "uncounted": [],
            "failing": [{"error": {"message": "out of memory"}}],
        }[body["model"]]
        events = "".join(f"data:{json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in chunks)
        return self.answer(200, f": hello\n\n{events}data: [DONE]\n\n", "text/event-stream")

    def answer(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture(scope="module")
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatsOnly) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def bench(*arguments):
    """In this process, which saves a second each time."""
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def counts(result):
    figures = json.loads(result.stdout)
    return figures["requests"], figures["prompt_tokens"], figures["output_tokens"]


def assert_fails(cause, *arguments):
    with pytest.raises((ServerError, BadInput), match=cause):
        bench(*arguments)


def test_it_counts_as_grpc_does(cluster, tmp_path):
    lines = {"messages": HELLO}, {"prompt": "The dog"}, {"prompt": [5, 6]}
    (workload := tmp_path / "workload.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--json", "--max-tokens", 40, "--streams", 2, "--workload", workload
    expected = counts(bench(*flags, "--address", cluster.address))
    assert counts(bench(*flags, "--url", f"{cluster.url}/v1/")) == expected
    assert_fails("404: .*absent", "--url", cluster.url, "--model", "absent")
    assert_fails("must look like http://", "--url", cluster.address)
    assert_refused(run("bench", "--url", f"http://{cluster.address}"), "no answer from")


def test_a_server_without_our_extensions(other):
    flags = "--url", other, "--json", "--api-key", "key", "--chat"
    result = bench(*flags, "--streams", 2)
    assert counts(result) == (8, 56, 40)
    assert "refuses ignore_eos" in result.stderr
    assert_fails("no usage", *flags, "--no-ignore-eos", "--model", "uncounted")
    assert_fails("mid-stream: out of memory", *flags, "--model", "failing")
    assert_fails("completions answered 404: <h1>Not found", *flags[:-1])
    assert_fails(r"401: who\?; see --api-key", "--url", other)
