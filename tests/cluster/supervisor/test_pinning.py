"""Whatever happens to a model's files, a load gives the first weights or names the change."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
from safetensors.torch import load_file, save

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.membership import difference, identity_of
from paceline.cluster.supervisor.private_folder import pin_models
from paceline.common.errors import ModelChanged
from paceline.common.grammars import GrammarCompiler
from paceline.kernels.cpu.backend import CpuBackend
from paceline.worker.config import shards
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.stored.format import ROUNDINGS
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.runtime.executor import Executor
from paceline.worker.speech.vocoder import Vocoder
from paceline.worker.step.loading import load_model
from paceline.worker.weights.tensors import map_tensor
from tests.checkpoints import edit_json
from tests.support.in_process import KV_BLOCKS, TOKENS, all_logits
from tests.support.weight_changes import TOUCHES, download_again, rename_over, rewrite_in_place

WEIGHTS = "model.safetensors"


def plan(folder, **flags):
    return plan_launches(str(folder), Settings(device="cpu", kv_cache_tokens=1024, **flags))


def pinned(folder, **flags):
    launches, private = plan(folder, **flags), folder.with_name("private")
    private.mkdir()
    pin_models(launches, private)
    return launches[1]


def load(launch, progress=lambda _: None):
    spec = read_config(Path(launch.model.folder), ROUNDINGS[launch.model.rounding])
    model = load_model(launch, spec, CpuBackend(1), Alone(), progress).model
    model.caches.allocate(KV_BLOCKS)
    return Executor(model)


def logits(launch):
    return all_logits(load(launch), TOKENS[:9])


@pytest.mark.parametrize("change", [rename_over, rewrite_in_place, os.unlink])
@pytest.mark.parametrize("whose", ["model", "drafter"])
def test_changed_weights_are_named(granite_copy, llama, change, whose):
    drafter = shutil.copytree(llama, granite_copy.with_name("drafter"))
    launch = pinned(granite_copy, draft_model=str(drafter))
    load(launch)
    change(path := granite_copy.with_name(whose) / WEIGHTS)
    with pytest.raises(ModelChanged, match=f"{path} has (changed|been removed) since"):
        load(launch)


@pytest.mark.parametrize("touch", TOUCHES)
def test_weights_with_the_same_bytes_are_accepted_and_hashed_once(
    granite_copy, llama, touch, monkeypatch
):
    drafter = shutil.copytree(llama, granite_copy.with_name("drafter"))
    launch = pinned(granite_copy, draft_model=str(drafter))
    first = logits(launch)
    for folder in granite_copy, drafter:
        touch(folder / WEIGHTS)
    assert logits(launch).equal(first)
    monkeypatch.setattr("paceline.worker.config.shards._hash", None)
    assert logits(launch).equal(first)


@pytest.mark.parametrize("during", ["weights.tensors.map_tensor", "config.shards._hash_piece"])
def test_so_are_those_downloaded_again_while_they_are_read(granite, granite_copy, during):
    real, left = resolve_name(name := f"paceline.worker.{during}"), [download_again]

    def interrupted(*arguments):
        if left:
            left.pop()(granite_copy / WEIGHTS)
        return real(*arguments)

    with patch(name, interrupted):
        assert logits(pinned(granite_copy)).equal(logits(plan(granite)[1]))
    assert not left


def test_and_a_whole_model_downloaded_again_between_planning_and_starting(granite_copy, tmp_path):
    launches = plan(granite_copy)
    for path in list(granite_copy.iterdir()):
        download_again(path)
    (tmp_path / "private").mkdir()
    pin_models(launches, tmp_path / "private")
    assert load(launches[1])


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_change_during_a_load_is_noticed_even_after_the_last_read(
    granite_copy, share, monkeypatch
):
    launch, left = pinned(granite_copy), [int(share * len(load_file(granite_copy / WEIGHTS)))]

    def map_and_change(*arguments):
        tensor, left[0] = map_tensor(*arguments), left[0] - 1
        if not left[0]:
            rewrite_in_place(granite_copy / WEIGHTS)
        return tensor

    monkeypatch.setattr("paceline.worker.weights.tensors.map_tensor", map_and_change)
    with pytest.raises(ModelChanged):
        load(launch)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
def test_a_change_between_planning_and_starting(granite_copy, tmp_path, name):
    launches = plan(granite_copy)
    rewrite_in_place(granite_copy / name)
    (tmp_path / "private").mkdir()
    with pytest.raises(ModelChanged, match=name):
        pin_models(launches, tmp_path / "private")


def test_moved_links_and_edited_small_files_have_no_effect(granite_copy, tmp_path):
    blob = (granite_copy / WEIGHTS).rename(tmp_path / "blob")  # as in the hub's cache
    (granite_copy / WEIGHTS).symlink_to(blob)
    (current := tmp_path / "current").symlink_to(granite_copy)
    launch = pinned(current)
    first = logits(launch)
    rewrite_in_place(other := shutil.copy(blob, tmp_path / "other"))
    for link, target in (granite_copy / WEIGHTS, other), (current, tmp_path):
        link.unlink()
        link.symlink_to(target)
    edit_json(granite_copy / "config.json", logits_scaling=3.0)
    (granite_copy / "tokenizer.json").write_text("{}")
    assert logits(launch).equal(first)
    assert GrammarCompiler(launch.model).compile('start: "a"')


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_loaded_model_keeps_nothing_of_its_file(granite_copy, quantization):
    executor = load(pinned(granite_copy, quantization=quantization))
    assert str(granite_copy / WEIGHTS) not in {m.path for m in psutil.Process().memory_maps()}
    assert all_logits(executor, TOKENS[:2]).isfinite().all()


@pytest.mark.parametrize("same", [True, False])
def test_a_codec_takes_a_copy_of_its_weights_and_no_others(higgs, tmp_path, same):
    folder = shutil.copytree(higgs, tmp_path / "model")
    private = Path(pinned(folder).model.folder)
    rewrite_in_place(folder / WEIGHTS)
    if same:
        shutil.copy(higgs / WEIGHTS, folder)
    with nullcontext() if same else pytest.raises(ModelChanged):
        assert Vocoder(private, torch.device("cpu")).context


def test_nodes_that_differ_in_one_bit_are_told_apart(granite, granite_copy):
    def identity(folder):
        return identity_of(plan(folder)[1], Settings())

    assert not difference(identity(granite), identity(granite_copy))
    rewrite_in_place(granite_copy / WEIGHTS)
    assert difference(identity(granite), identity(granite_copy)).startswith("its model is")


def test_a_load_parses_each_header_once(granite_copy, monkeypatch):
    launch, opened = pinned(granite_copy), Mock(wraps=shards.safe_open)
    monkeypatch.setattr(shards, "safe_open", opened)
    load(launch)
    assert opened.call_count == 1


def test_mapped_tensors_are_the_librarys(tmp_path):
    kinds = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int64
    saved = {str(kind): (torch.rand(3, 5) * 9).to(kind) for kind in kinds}
    saved |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(2.0)}
    data = save(saved)
    length = int.from_bytes(data[:8], "little")
    for padding in 0, 1:  # some writers do not align the data
        header = (length + padding).to_bytes(8, "little") + data[8 : 8 + length] + b" " * padding
        (tmp_path / WEIGHTS).write_bytes(header + data[8 + length :])
        for name, stored in shards.locate_tensors(tmp_path).items():
            torch.testing.assert_close(map_tensor(name, stored), saved[name], rtol=0, atol=0)
