"""A speech model on real clusters: against transformers, against plain, and through each API."""

import base64
import io
import json
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import soundfile
import torch

from paceline.cluster.client import PacelineError
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from paceline.worker.speech.voices import VoiceEncoder, read_clip
from tests.support.clips import clip
from tests.support.clusters import PACELINE, layout, running_cluster, wait_until
from tests.support.faults import restarts
from tests.support.higgs import BOC, BOOKS, HiggsOracle

rng = random.Random(0)
VOICE = [rng.choices(range(BOC), k=BOOKS) for _ in range(30)]
TWIN = [*VOICE[:3], [*VOICE[3][:-1], (VOICE[3][-1] + 1) % BOC], *VOICE[4:]]
REQUESTS = [
    {"seed": seed, "max_tokens": 90, "frames": [None, VOICE, TWIN][seed % 3], **shape}
    for seed, shape in enumerate([{}, {"top_k": 30}, {"top_p": 0.9}, {"temperature": 1.5}] * 3)
]


def join(pieces):
    pieces = list(pieces)
    rows = [row for piece in pieces for row in piece.rows]
    return SimpleNamespace(
        rows=[list(row.codes) for row in rows],
        logprobs=[list(row.logprobs) for row in rows],
        frames=[list(frame.codes) for piece in pieces for frame in piece.frames],
        audio=b"".join(piece.audio for piece in pieces),
        reason=pieces[-1].finish_reason,
    )


def say(cluster, text="The sky is blue", **options):
    return join(cluster.client.speak(text, logprobs=True, **options))


@pytest.fixture(scope="module")
def oracle(higgs):
    return HiggsOracle(higgs)


@pytest.fixture(scope="module")
def speaker(higgs):
    with running_cluster(higgs, plain=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(speaker):
    replies = [say(speaker, **options) for options in REQUESTS]
    assert {each.reason for each in replies} == {FINISH_REASON_STOP, FINISH_REASON_LENGTH}
    return replies


@pytest.fixture(scope="module")
def longest(expected):
    return max(zip(REQUESTS[::3], expected[::3], strict=True), key=lambda p: len(p[1].frames))


def test_logits_are_transformers(higgs, oracle):
    text = "Hi <|emotion:joy|>you"
    with running_cluster(higgs, plain=True, faults="unrounded") as speaker:
        reply = say(speaker, text, frames=VOICE, transcript="One two", temperature=0.7, seed=1)
    voice = "<|tts|><|ref_text|>One two<|ref_audio|>", oracle.delayed(VOICE)
    logits = oracle.logits(*voice, f"<|text|>{text}<|audio|>", reply.rows[:-1])[-len(reply.rows) :]
    theirs = (logits / 0.7).log_softmax(-1).gather(2, torch.tensor(reply.rows)[..., None])[..., 0]
    torch.testing.assert_close(torch.tensor(reply.logprobs), theirs.tril(), atol=0.02, rtol=0)


def test_streamed_audio_is_transformers_whole_waveform(oracle, longest):
    _, reply = longest
    theirs = oracle.waveform(reply.frames)
    assert len(reply.frames) > 40
    assert 0.01 < theirs.std() < 0.5
    ours = torch.tensor(np.frombuffer(reply.audio, "<i2"))
    assert (ours - theirs.clamp(-1, 1) * 32767).abs().max() < 1  # the last of 16 bits


@pytest.mark.parametrize(("name", "faults"), [("tp2", ""), ("dp2 tp2", "buckets busy-device")])
def test_equals_plain_in_a_batch_after_preemption_and_a_restart(higgs, expected, name, faults):
    flags = {"kv_cache_tokens": 160, "max_num_batched_tokens": 24, "faults": f"no-record {faults}"}
    with running_cluster(higgs, **layout(name), **flags) as cluster, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda options: say(cluster, **options), REQUESTS)) == expected
        assert cluster.metric("vllm:num_preemptions_total")
        assert cluster.metric("vllm:prompt_tokens_cached_total")
        assert cluster.metric("paceline:over_runs_total")
        assert bool(cluster.metric("paceline:steps_total", fed="true")) == bool(faults)
        cluster.assert_clean()


def test_a_restart_in_each_phase_and_a_dead_codec_change_nothing(higgs, expected):
    pairs = zip(REQUESTS, expected, strict=True)
    ends = [pair for pair in pairs if pair[1].reason == FINISH_REASON_STOP]
    options, want = max(ends, key=lambda pair: len(pair[1].rows))
    with running_cluster(higgs, faults="scripted-death") as cluster:
        (codec,) = cluster.frontends[0].children()
        os.kill(codec.pid, signal.SIGKILL)
        for count, step in enumerate([3, BOOKS + 1, len(want.rows) - 3], 1):
            cluster.kill_last_rank_after(step)
            assert say(cluster, **options) == want
            assert restarts(cluster) == count


def test_a_request_is_not_finished_until_its_audio_is(higgs, tmp_path):
    folder = shutil.copytree(higgs, tmp_path / "model")
    with running_cluster(folder, drain_timeout=0.2) as cluster, ThreadPoolExecutor(1) as pool:
        endings = partial(cluster.metric, "vllm:request_success_total")
        weights = (folder / "model.safetensors").rename(folder / "away")
        for frontend in cluster.frontends:
            frontend.children()[0].kill()
        wait_until(lambda: cluster.get("/health").text == "codec down\n")  # with no request
        assert [cluster.get(path).status_code for path in ("/health", "/live")] == [503, 200]
        with pytest.raises(PacelineError, match="codec's process failed"):
            say(cluster, seed=0, max_tokens=20)
        assert endings() == endings(finished_reason="error") == 1

        weights.rename(folder / "model.safetensors")
        wait_until(lambda: cluster.get("/health").is_success)
        assert say(cluster, seed=0, max_tokens=20).audio
        wait_until(lambda: endings(finished_reason="length") == 1)

        for frontend in cluster.frontends:
            frontend.children()[-1].suspend()
        waiting = pool.submit(say, cluster, seed=0, max_tokens=20)
        wait_until(lambda: cluster.metric("vllm:generation_tokens_total") == 60)
        cluster.supervisor.drain()
        cluster.supervisor.wait()
        with pytest.raises(PacelineError, match="--drain-timeout"):
            waiting.result()


def test_a_voice_from_a_clip(higgs, speaker):
    encoder, other = VoiceEncoder(higgs, torch.device("cpu")), clip(2, 44100, 2, "flac")
    frames = encoder.encode(read_clip(other), BOOKS).tolist()
    short = {"seed": 1, "max_tokens": 12}
    assert say(speaker, clip=other, **short) == say(speaker, frames=frames, **short)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " "}, "text is empty"),
        ({"text": "x" * 600}, "context holds 512"),
        ({"max_tokens": 0}, "at least 1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"frames": [[BOC] * BOOKS]}, "8 codes below 64"),
        ({"frames": [[1]]}, "8 codes below 64"),
        ({"transcript": "words"}, "needs a clip or frames"),
        ({"clip": b"RIFF and no more"}, "not a readable"),
        ({"clip": clip(31, 8000, kind="flac")}, "longer than 30 seconds"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests(speaker, options, message):
    with pytest.raises(PacelineError, match=message):
        say(speaker, **options)


def test_each_kind_of_model_refuses_the_others_requests(speaker, cluster):
    with pytest.raises(PacelineError, match="only speaks"):
        speaker.client.generate("Hello")
    with pytest.raises(PacelineError, match="cannot speak"):
        say(cluster)
    assert cluster.post("/v1/audio/speech", input="Hello").status_code == 400


def test_text_stays_text(speaker):
    def length(text):
        return list(speaker.client.speak(text, max_tokens=1))[-1].usage.prompt_tokens

    assert length("<|emotion:joy|>") == 4 < length("<|audio|>")


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
def test_the_sdk_fetches_a_playable_file(speaker, longest, kind):
    (options, want), sdk = longest, openai.OpenAI(base_url=f"{speaker.url}/v1", api_key="unused")
    name = speaker.client.server_info().model
    reply = sdk.audio.speech.create(
        model=name,
        input="The sky is blue",
        voice="alloy",
        response_format=kind,
        extra_body=sent(options),
    )
    samples, rate = soundfile.read(io.BytesIO(reply.content), dtype="int16")
    assert (rate, len(samples)) == (24000, len(want.audio) // 2)
    assert kind == "mp3" or samples.tobytes() == want.audio


def sent(options):
    return {"ref_codes" if name == "frames" else name: value for name, value in options.items()}


def test_http_streams_and_says_when_it_hit_the_cap(speaker, longest):
    def post(**body):
        return speaker.post("/v1/audio/speech", **{"input": "The sky is blue", **body})

    options, want = sent(longest[0]), longest[1]
    assert post(response_format="pcm", stream=True, **options).content == want.audio
    lines = post(response_format="pcm", stream_format="sse", **options).text.split("\n\n")
    *deltas, done = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    assert len(deltas) > 2
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == want.audio
    assert done["usage"]["output_tokens"] == len(want.rows)
    for kind in ("wav", "flac", "mp3"):
        cut = post(max_tokens=3, response_format=kind)
        assert cut.headers["x-finish-reason"] == "length"
        assert soundfile.info(io.BytesIO(cut.content)).duration < 0.1
    for body in (
        {"voice": "someone"},
        {"speed": 2},
        {"ref_audio": "a/b.wav"},
        {"ref_codes": [[-1]]},
    ):
        assert post(**body).status_code == 400


@pytest.mark.parametrize("own", [False, True], ids=["address", "model"])
def test_the_command(speaker, higgs, tmp_path, own):
    where = ["--model", higgs] if own else ["--address", speaker.address]
    flags = [*where, "--seed", "0", "--max-tokens", "20"]
    command = [PACELINE, "speak", "Hello", "-o", tmp_path / "out.wav", *flags]
    subprocess.run(command, check=True, timeout=120)
    samples, _ = soundfile.read(tmp_path / "out.wav", dtype="int16")
    assert samples.tobytes() == say(speaker, "Hello", seed=0, max_tokens=20).audio
