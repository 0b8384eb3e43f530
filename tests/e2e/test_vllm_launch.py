"""A server that was started with vLLM's flags does what they say."""

import json

import httpx
import pytest

from benchmarks.loads import SHAPES
from paceline.cluster.planning.edits import described, edited_files
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.worker.config.families.registry import read_config
from tests.checkpoints import edit_json
from tests.support.clusters import running_cluster
from tests.support.servers import serve

PAGE = "http://localhost:3000"
CHAT = {"messages": [{"role": "user", "content": "sky"}], "return_token_ids": True}


@pytest.fixture(scope="module")
def migrated(granite, tmp_path_factory):
    template = tmp_path_factory.mktemp("flags") / "template.jinja"
    template.write_text("{{ greeting }} {{ messages[0].content }}", "utf-8-sig")
    flags = [
        *("--served-model-name", "one", "two", "-tp", 2, "--trust-remote-code", "--seed", 5),
        *("--chat-template", template, "--default-chat-template-kwargs", '{"greeting": "The"}'),
        *("--hf-overrides", '{"rope_theta": 50}', "--attention-backend", "X"),
        *("--override-generation-config", '{"temperature": 0, "max_new_tokens": 30}'),
        *("--allowed-origins", json.dumps([PAGE]), "--port", 0),
    ]
    with serve(granite, *flags, VLLM_API_KEY="key") as server:
        server.wait_until_ready()
        headers = {"authorization": "Bearer key"}
        with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as server.http:
            yield server
        server.process.terminate()
        assert server.status() == 0


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json=CHAT | fields)


def test_it_equals_a_checkpoint_with_those_edits_and_not_the_original(
    migrated, granite_copy, plain
):
    edit_json(granite_copy / "config.json", rope_parameters={"rope_theta": 50})
    with running_cluster(granite_copy, plain=True) as edited:
        expected, original = (
            list(each.client.generate("The sky", max_tokens=30).choices[0].token_ids)
            for each in (edited, plain)
        )
    assert chat(migrated).json()["choices"][0]["token_ids"] == expected != original


def test_a_requests_own_template_arguments_win(migrated):
    ids = chat(migrated, chat_template_kwargs={"greeting": "A"}).json()["prompt_token_ids"]
    assert migrated.http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == "A sky"


def test_names_the_key_and_the_log(migrated):
    assert [each["id"] for each in migrated.http.get("/v1/models").json()["data"]] == ["one", "two"]
    assert [chat(migrated, model=name).status_code for name in ("two", "three")] == [200, 404]
    assert migrated.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
    for flag in ("--trust-remote-code", "--attention-backend"):
        assert migrated.log.count(flag) == 1
    assert "rank=1" in migrated.log


def test_only_the_allowed_pages_may_call(migrated, cluster):
    def allowed(url, origin):
        asking = {"origin": origin, "access-control-request-method": "POST"}
        asking["access-control-request-headers"] = "authorization,content-type"
        answer = httpx.options(f"{url}/v1/chat/completions", headers=asking, trust_env=False)
        return answer.headers.get("access-control-allow-origin")

    assert allowed(migrated.url, PAGE) == PAGE
    assert allowed(migrated.url, "http://localhost:3001") is None
    assert allowed(cluster.url, PAGE) is None
    refused = migrated.http.get("/v1/models", headers={"origin": PAGE, "authorization": ""})
    assert refused.headers["access-control-allow-origin"] == PAGE


def test_a_servers_seed_repeats_its_requests_seeds(granite):
    def seeds():
        with running_cluster(granite, seed=5) as seeded:
            return [seeded.client.generate([5], max_tokens=1, temperature=1).seed for _ in range(2)]

    first = seeds()
    assert first == seeds()
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"chat_template": "nowhere.jinja"}, "--chat-template: nowhere.jinja is missing"),
        ({"chat_template": "examples/a.jinja"}, "vLLM's examples/. Leave the flag out"),
        ({"chat_template": "{% if %}"}, "cannot use the chat template"),
        ({"generation_config": "atuo"}, "--generation-config atuo is not none, auto or a folder"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "hidden_act = 'relu'"),
        ({"hf_overrides": {"text_config": "x"}}, "text_config must be an object"),
    ],
)
def test_bad_edits_stop_the_start(granite, flags, message):
    with pytest.raises(StartupError, match=message):
        plan_launches(str(granite), Settings(device="cpu", **flags))


YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("change", [{"rope_parameters": YARN}, {"rope_scaling": None}])
def test_overrides_reach_the_text_config(change):
    def layers(overrides):
        with described(folder, edited_files(folder, Settings(hf_overrides=overrides))) as seen:
            return read_config(seen).layers

    folder = SHAPES / "kimi-k2.5"
    assert layers(change) == layers({"text_config": change}) != layers({})


def test_overrides_that_change_nothing_are_pointed_out(granite, caplog):
    plan_launches(str(granite), Settings(device="cpu", hf_overrides={"rope_thetta": 5}))
    assert "--hf-overrides changes nothing" in caplog.text
