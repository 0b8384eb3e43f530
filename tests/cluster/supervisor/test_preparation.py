"""What a reload finds out about a folder while the old ranks still serve."""

import itertools
import json
import os
import shutil

import pytest
import torch
import transformers

from paceline.cluster.planning import new_weights
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.reloading import Preparation
from paceline.proto.control_pb2 import Weights
from paceline.worker.step.dry_run import dry_run
from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.cluster.supervisor.test_pinning import WEIGHTS, load, pinned, plan
from tests.support.clusters import wait_until
from tests.support.drafters import MtpOracle
from tests.support.weight_changes import rewrite_in_place

NORM, IDS = "model.norm.weight", itertools.count(1)


@pytest.fixture(autouse=True)
def dry_runs(monkeypatch):
    """In this process, which has torch already. tests/e2e starts the real one."""
    seen = []

    def in_process(private, drafter):
        seen.append(private)
        dry_run(str(private), drafter.kind)

    monkeypatch.setattr(new_weights, "_dry_run", in_process)
    return seen


@pytest.fixture
def new(granite, tmp_path):
    return shutil.copytree(granite, tmp_path / "new")


def prepare(rank, folder):
    rank.runtime_folder = os.path.dirname(rank.model.folder)
    preparation = Preparation(Weights(id=next(IDS), folder=str(folder)), rank, Settings(), {})
    wait_until(lambda: preparation.outcome is not None)
    return preparation


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(5)}), f"{NORM} has shape (5,)"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].int()}), "type torch.int32"),
        (lambda tensors: tensors.update({"v_head": torch.ones(5)}), "no use for tensor v_head"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].half()}), "fp16"),
    ],
)
def test_bad_tensors_are_named(granite_copy, new, edit, cause):
    edit_tensors(new, edit)
    assert cause in prepare(pinned(granite_copy), new).outcome.error


def test_so_are_those_written_over_the_served_ones(granite_copy):
    rank = pinned(granite_copy)
    edit_tensors(granite_copy, lambda tensors: tensors.pop(NORM))
    assert f"lacks tensor {NORM}" in prepare(rank, granite_copy).outcome.error


def test_a_shard_that_is_still_being_written(granite_copy, new):
    os.truncate(new / WEIGHTS, (new / WEIGHTS).stat().st_size - 1)
    assert f"cannot read {new / WEIGHTS}" in prepare(pinned(granite_copy), new).outcome.error


@pytest.mark.parametrize("speculate", ["mtp", "ngram"])
def test_an_mtp_head_is_needed_only_while_it_drafts(hybrid, tmp_path, speculate):
    MtpOracle(served := shutil.copytree(hybrid, tmp_path / "model"))
    error = prepare(pinned(served, speculate=speculate), hybrid).outcome.error
    assert "lacks tensor mtp." in error if speculate == "mtp" else not error


def test_a_drafter_that_could_not_be_loaded_again(granite_copy, llama, new):
    drafter = shutil.copytree(llama, new.with_name("drafter"))
    rank = pinned(granite_copy, draft_model=str(drafter))
    rewrite_in_place(drafter / WEIGHTS)
    assert f"{drafter / WEIGHTS} has changed" in prepare(rank, new).outcome.error


def test_another_layout_gets_a_dry_run_and_the_same_one_does_not(hybrid, tmp_path, dry_runs):
    rank = pinned(shutil.copytree(hybrid, tmp_path / "model"))
    assert (prepare(rank, hybrid).outcome.error, dry_runs) == ("", [])
    other = write_checkpoint("qwen3_5_moe", tmp_path / "other", dtype=torch.float32, stacked=True)
    assert (prepare(rank, other).outcome.error, len(dry_runs)) == ("", 1)


def test_the_last_expert_is_checked_too(hybrid, tmp_path):
    name = "model.layers.1.mlp.experts.6.down_proj.weight"
    rank = pinned(served := shutil.copytree(hybrid, tmp_path / "model"))
    edit_tensors(served, lambda tensors: tensors.update({name: tensors[name][:, 1:].clone()}))
    assert f"{name} has shape" in prepare(rank, served).outcome.error


def test_reloaded_weights_may_be_touched(granite_copy, new):
    rank = pinned(granite_copy)
    rank.model.CopyFrom(prepare(rank, new).model)
    (new / WEIGHTS).touch()
    assert load(rank)


def test_an_adapter_and_a_path_that_is_none(granite_copy, tmp_path):
    rank = pinned(granite_copy)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "merge" in prepare(rank, tmp_path).outcome.error
    assert "NUL" in prepare(rank, "step\0").outcome.error


@pytest.mark.parametrize("same", [True, False])
def test_a_tokenizer_saved_anew_gives_the_fingerprint_of_a_start_there(granite_copy, new, same):
    description = json.loads((granite_copy / "tokenizer.json").read_text())
    edit_json(granite_copy / "tokenizer.json", post_processor=None)
    edit_json(granite_copy / "tokenizer_config.json", model_max_length=99)
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite_copy)
    tokenizer.save_pretrained(new)
    if not same:
        splits = description["pre_tokenizer"] | {"add_prefix_space": True}
        edit_json(new / "tokenizer.json", pre_tokenizer=splits)
    rank, started_there = pinned(granite_copy), plan(new)[1].model.digest
    reloaded = prepare(rank, new)
    assert started_there != rank.model.digest
    assert reloaded.model.digest == (started_there if same else rank.model.digest)
    assert ("tokenizer.json" in reloaded.ignored_files) != same
