"""Pauses, resets and reloads on two ranks, against plain decoding on each set of weights."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from safetensors.torch import load_file, save_file

from paceline.cluster.client import Client
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor import follower
from paceline.cluster.supervisor.reloading import Preparation
from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import Weights
from paceline.proto.inference_pb2 import FINISH_REASON_ABORT
from tests.checkpoints import edit_json
from tests.e2e.test_nodes import following
from tests.support.clusters import frozen_worker, running_cluster, wait_until
from tests.support.faults import restarts, wait_for_recovery
from tests.support.rigged_router import StepClock
from tests.support.servers import two_nodes

KEY, WEIGHTS, PROMPT = "secret", "model.safetensors", list(range(5, 45))
FIRST_TOKENS = "vllm:time_to_first_token_seconds_count"


def changed(original, folder, change):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(change(load_file(original / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
    return folder


def trained(tensors):
    return {name: each.flip(0).contiguous() for name, each in tensors.items()}


def without_a_tensor(tensors):
    return {name: each for name, each in tensors.items() if name != "model.norm.weight"}


def decoded(plain, prompt=PROMPT, count=20):
    reply = plain.client.generate(prompt, max_tokens=count, ignore_eos=True)
    return list(reply.choices[0].token_ids), reply.system_fingerprint


class Trainer:
    def __init__(self, cluster, http):
        self.cluster, self.http = cluster, http

    def post(self, path, **body):
        return self.http.post(path, json=body).json()

    def complete(self, count=20, **body):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
        return self.post("/v1/completions", prompt=PROMPT, max_tokens=count, **body)

    def decoded(self):
        reply = self.complete()
        return reply["choices"][0]["token_ids"], reply["system_fingerprint"]

    def reload(self, folder, **body):
        return self.post("/update_weights_from_disk", model_path=str(folder), **body)

    def wait_for(self, gauge):
        wait_until(lambda: self.cluster.metric(f"vllm:num_requests_{gauge}"))

    @contextmanager
    def paused_in_mid_reply(self, mode, **body):
        """The pause begins during the first step, so the reply has a few tokens."""
        with ThreadPoolExecutor(3) as pool:
            with frozen_worker(self.cluster):
                reply = pool.submit(self.complete, **body)
                self.wait_for("running")
                pausing = pool.submit(self.post, f"/pause?mode={mode}")
                wait_until(lambda: self.http.get("/is_paused").json()["is_paused"])
            try:
                assert pausing.result() == {"status": "paused"}
                yield reply, pool
            finally:
                assert self.post("/resume") == {"status": "resumed"}


@contextmanager
def training(model, **flags):
    flags |= {"ranks": 2, "api_key": "a client's", "admin_key": KEY, "enable_training_routes": True}
    with running_cluster(model, **flags) as cluster:
        headers = {"authorization": f"Bearer {KEY}"}
        with httpx.Client(
            base_url=cluster.url, headers=headers, trust_env=False, timeout=60
        ) as http:
            yield Trainer(cluster, http)


@pytest.fixture(scope="module")
def new(granite, tmp_path_factory):
    return changed(granite, tmp_path_factory.mktemp("new"), trained)


@pytest.fixture(scope="module")
def fresh(new):
    with running_cluster(new, plain=True) as running:
        yield running


def test_the_routes_need_the_flag_and_the_flag_a_key(granite, plain):
    assert plain.post("/pause").status_code == 404
    with pytest.raises(StartupError, match="needs --admin-key"):
        plan_launches(str(granite), Settings(enable_training_routes=True))


def test_pauses_and_resets_change_no_token(granite, plain):
    expected, _ = decoded(plain)
    with training(granite) as trainer:
        assert trainer.cluster.post("/pause").status_code == 401
        assert trainer.http.post("/pause?mode=nap").status_code == 400
        with trainer.paused_in_mid_reply("wait") as (reply, pool):
            assert reply.result()["choices"][0]["token_ids"] == expected
            late = pool.submit(trainer.complete)
            trainer.wait_for("waiting")
            trainer.post("/pause")
            assert not late.done()
        assert late.result()["choices"][0]["token_ids"] == expected

        def cached():
            return trainer.complete()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached()
        assert trainer.post("/reset_prefix_cache") == {"success": True}
        assert not cached()

        with trainer.paused_in_mid_reply("keep", n=2) as (reply, _):
            assert trainer.post("/reset_prefix_cache") == {"success": False}
            assert trainer.post("/reset_prefix_cache?reset_running_requests=true")["success"]
            trainer.post("/pause?mode=abort")
            begun, unbegun = reply.result()["choices"]
        assert begun["finish_reason"] == unbegun["finish_reason"] == "abort"
        assert begun["token_ids"] == expected[: len(begun["token_ids"])] != []
        assert unbegun["token_ids"] == []
        trainer.cluster.assert_clean()

        with ThreadPoolExecutor(1) as pool:
            trainer.post("/pause?mode=keep")
            reply = pool.submit(trainer.decoded)
            trainer.wait_for("waiting")
            trainer.cluster.supervisor.drain()
            assert reply.result()[0] == expected
        trainer.cluster.supervisor.wait(20)


def test_a_reload_is_all_or_nothing(granite, granite_copy, plain, new, fresh, tmp_path):
    other = changed(granite, tmp_path / "other", dict)
    edit_json(other / "config.json", num_hidden_layers=1)
    with (
        training(granite_copy, max_restarts=1) as trainer,
    ):
        before, after = decoded(plain), decoded(fresh)
        assert before[0] != after[0]
        assert before[1] != after[1]
        for folder, cause in {
            tmp_path / "absent": "is not a folder",
            other: "another model",
        }.items():
            answer = trainer.reload(folder)
            assert not answer["success"]
            assert cause in answer["message"]
            assert trainer.decoded() == before

        with trainer.paused_in_mid_reply("keep") as (kept, pool):
            late = pool.submit(trainer.decoded)
            trainer.wait_for("waiting")
            answer = trainer.reload(new, weight_version="1")
        assert (answer["system_fingerprint"], answer["weight_version"]) == (after[1], "1")
        assert late.result() == after
        (choice,) = kept.result()["choices"]
        (change,) = choice["weight_changes"]
        at = change["token_index"]
        assert (kept.result()["system_fingerprint"], change["system_fingerprint"]) == (
            before[1],
            after[1],
        )
        rest, _ = decoded(fresh, PROMPT + before[0][:at], 20 - at)
        assert choice["token_ids"] == before[0][:at] + rest != before[0]

        so_far = restarts(trainer.cluster)
        os.kill(trainer.cluster.supervisor.children[-1].process.pid, signal.SIGKILL)
        wait_for_recovery(trainer.cluster, so_far + 1)
        assert trainer.decoded() == after

        trainer.post("/pause")
        with ThreadPoolExecutor(1) as pool:
            body = {"prompt": PROMPT, "max_tokens": 3, "stream": True}
            stream = pool.submit(trainer.http.post, "/v1/completions", json=body)
            trainer.wait_for("waiting")
            assert trainer.reload(granite)["success"]
            trainer.post("/resume")
            assert before[1] in stream.result().text
            assert after[1] not in stream.result().text


def test_a_long_pause_and_a_death_in_mid_load(granite, plain, new, clock):
    with training(granite, faults="slow-start step-clock") as trainer:
        cluster, expected = trainer.cluster, decoded(plain)
        with trainer.paused_in_mid_reply("keep") as (kept, pool):
            StepClock(cluster.folder).skip(3600)
            clock.skip(30, cluster.supervisor)  # longer than a rank may be silent
            assert not restarts(cluster)
            (cluster.folder / "hold").touch()
            old = {child.process.pid for child in cluster.supervisor.children[1:]}
            loading = pool.submit(trainer.reload, new)
            wait_until(lambda: len({c.process.pid for c in cluster.supervisor.children} - old) == 3)
            assert "under way" in trainer.reload(new)["message"]
            os.kill(cluster.supervisor.children[-1].process.pid, signal.SIGKILL)
            (cluster.folder / "hold").unlink()
            assert "the old weights are serving again" in loading.result()["message"]
        (choice,) = kept.result()["choices"]
        assert (choice["token_ids"], kept.result()["system_fingerprint"]) == expected
        assert not choice.get("weight_changes")


def test_the_other_apis_tell_of_aborts_and_of_new_weights(granite, new, fresh):
    long = {"ignore_eos": True, "temperature": 0}
    with (
        training(granite, faults="slow-steps", speculate="off") as trainer,
        Client(trainer.cluster.address, api_key=KEY) as client,
    ):

        def interrupted(mode, then=lambda: None):
            hello = [{"role": "user", "content": "Hi"}]
            with ThreadPoolExecutor(4) as pool:
                firsts = trainer.cluster.metric(FIRST_TOKENS)
                replies = [
                    pool.submit(client.generate, PROMPT, max_tokens=150, **long),
                    pool.submit(
                        trainer.post, "/v1/messages", messages=hello, max_tokens=150, **long
                    ),
                    pool.submit(
                        trainer.post, "/v1/responses", input="Hi", max_output_tokens=150, **long
                    ),
                ]
                wait_until(lambda: trainer.cluster.metric(FIRST_TOKENS) >= firsts + 3)
                trainer.post(f"/pause?mode={mode}")
                then()
                trainer.post("/resume")
                return [each.result() for each in replies]

        grpc, message, response = interrupted("abort")
        assert grpc.choices[0].finish_reason == FINISH_REASON_ABORT
        assert (message["stop_reason"], response["status"]) == ("pause_turn", "incomplete")
        grpc, *others = interrupted("keep", lambda: trainer.reload(new))
        told = [each["weight_changes"][0]["system_fingerprint"] for each in others]
        told.append(grpc.choices[0].weight_changes[0].system_fingerprint)
        assert told == [decoded(fresh)[1]] * 3


def test_a_folder_can_be_overwritten_even_after_a_bad_write(granite, granite_copy, plain, caplog):
    with training(granite_copy, max_restarts=1) as trainer:
        changed(granite, granite_copy, without_a_tensor)
        assert "norm.weight; nothing has changed" in trainer.reload(granite_copy)["message"]
        assert (trainer.decoded(), restarts(trainer.cluster)) == (decoded(plain), 0)
        os.kill(trainer.cluster.supervisor.children[-1].process.pid, signal.SIGKILL)
        wait_until(lambda: "nothing to go back to" in caplog.text)
        assert trainer.cluster.get("/health").status_code == 503
        shutil.copyfile(granite / WEIGHTS, granite_copy / WEIGHTS)
        assert trainer.post("/collective_rpc", method="reload_weights") == {"results": [None] * 2}
        assert trainer.decoded() == decoded(plain)


def test_nodes_reload_together_or_not_at_all(granite, plain, new, fresh, monkeypatch):
    def elsewhere(weights, *others):
        return Preparation(Weights(id=weights.id, folder=str(granite)), *others)

    group = two_nodes() | {"ranks": 2}
    with ExitStack() as first:
        first.enter_context(following(granite, **group))
        with training(granite, **group) as trainer:
            with monkeypatch.context() as patch:
                patch.setattr(follower, "Preparation", elsewhere)
                assert "on node 1" in trainer.reload(new)["message"]
            assert trainer.decoded() == decoded(plain)
            assert trainer.reload(new)["success"]
            assert trainer.decoded() == decoded(fresh)
            so_far = restarts(trainer.cluster)
            first.close()
            with following(granite, **group):
                wait_for_recovery(trainer.cluster, so_far + 1)
                assert trainer.decoded() == decoded(fresh)
