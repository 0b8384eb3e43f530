"""From generation_config.json and the flags to what a request samples with."""

import json
import shutil
from pathlib import Path

import pytest

from paceline.cluster.planning import fingerprint
from paceline.cluster.planning.edits import described
from paceline.cluster.planning.fitting import _served, plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.requests import make_request
from paceline.common.errors import StartupError
from paceline.router.frontend.input.sampling import Defaults, read_defaults
from paceline.router.frontend.input.validation import Validator
from paceline.worker.config.families.registry import read_config

CONFIG = {
    **{"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128},
}
OWN = {"do_sample": True, "temperature": 0.75, "top_k": 20, "top_p": 0.5}
OWN |= {"repetition_penalty": 1, "max_new_tokens": 33}
SPEECH_CONFIG = Path(__file__).parents[3] / "benchmarks/shapes/higgs-audio-v3-tts-4b/config.json"
NONE = 1, 0, 1, 127


@pytest.fixture
def plan(tmp_path):
    def launch(generation, **flags):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return plan_launches(str(tmp_path), Settings(device="cpu", load_format="dummy", **flags))[0]

    return launch


def picked(launch, **request):
    with described(Path(launch.model.folder), launch.edited_files) as folder:
        launch.model.folder = str(folder)
        validator = Validator(launch.model, launch.limits)
    options = validator.validate(make_request([5], request)).options
    return options.temperature, options.top_k, options.top_p, options.max_tokens


@pytest.mark.parametrize(
    ("source", "override", "expected"),
    [
        ({}, {}, (0.75, 20, 0.5, 33)),
        ({}, {"temperature": "0.5"}, (0.5, 20, 0.5, 33)),
        ({}, {"top_k": -1, "top_p": None, "max_new_tokens": "8"}, (0.75, 0, 1, 8)),
        ({"generation_config": "none"}, {}, NONE),
        ({"generation_config": "vllm"}, {"top_k": 3}, (1, 3, 1, 127)),
    ],
)
def test_an_override_merges_into_the_checkpoints(plan, source, override, expected):
    assert picked(plan(OWN, **source, override_generation_config=override)) == expected


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        ({"do_sample": False, "temperature": 0.5, "max_length": 20}, (0.5, 0, 1, 127)),
        (dict.fromkeys(OWN), NONE),
        ({"top_k": 0, "max_new_tokens": -1, "num_beams": 4, "typical_p": 1.0}, NONE),
        ({"top_k": 50.0, "max_new_tokens": 1e5, "temperature": 1}, (1, 50, 1, 127)),
        ({"top_k": 1000, "top_p": "0.25"}, (1, 64, 0.25, 127)),
    ],
)
def test_files_as_they_are_published(plan, published, expected):
    assert picked(plan(published)) == expected


@pytest.mark.parametrize("bad", [{"top_p": 0}, {"top_k": 0.5}, {"temperature": [1]}])
def test_a_bad_default_is_named_with_remedies_that_work(plan, bad):
    with pytest.raises(StartupError, match=rf"{next(iter(bad))} is .* --override-generation-c"):
        plan(bad)
    assert picked(plan(bad, override_generation_config=dict.fromkeys(bad))) == NONE
    assert picked(plan(bad, generation_config="none")) == NONE


def test_the_operators_length_limits_a_reply_and_the_checkpoints_does_not(plan, tmp_path):
    def length(**flags):
        return picked(plan(OWN, **flags), max_tokens=50)[-1]

    assert length() == length(override_generation_config={"top_k": 3}) == 50
    assert length(override_generation_config={"max_new_tokens": 8}) == 8
    assert length(generation_config=str(tmp_path)) == 33


def test_speech_reads_no_defaults_so_they_stay_out_of_its_fingerprint(tmp_path):
    shutil.copy(SPEECH_CONFIG, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(OWN))
    spec, usual = read_config(tmp_path), Settings(load_format="dummy")
    served = _served("speaker", tmp_path, spec, usual)
    assert read_defaults(served, tmp_path) == Defaults({})


def test_an_overrides_unread_keys_are_pointed_out(plan, caplog):
    plan(OWN, override_generation_config={"max_tokens": 8, "top_k": 3})
    assert "no effect from max_tokens;" in caplog.text


@pytest.mark.parametrize(
    ("published", "source", "override", "released"),
    [
        ({"eos_token_id": 2}, "auto", {}, "a97a8bcb4d76c77e"),
        ({"eos_token_id": 2}, "none", {}, "a97a8bcb4d76c77e"),
        (OWN, "none", {}, "f31224ddbcf3a03b"),
        (OWN, "auto", {}, "4a67b4f1ba120c42"),
        (OWN, "auto", {"top_k": -1, "max_new_tokens": 8}, "845b0c14b32d2771"),
        (OWN, "none", {"temperature": 0}, "5c4e59b72f90d119"),
    ],
)
def test_the_digests_of_release_0_2(plan, published, source, override, released, monkeypatch):
    monkeypatch.setattr(fingerprint, "version", lambda _: "0")
    monkeypatch.setattr(fingerprint, "ARITHMETIC_VERSION", 0)
    launch = plan(published, generation_config=source, override_generation_config=override)
    assert launch.model.digest.startswith(released)
