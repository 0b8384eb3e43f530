"""Where a model comes from: the hub's own client against a small hub, and odd folders."""

from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import enable_progress_bars

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.common.grammars import GrammarCompiler
from paceline.router.frontend.formats.template import ChatTemplate
from paceline.router.frontend.formats.tokenizer import Tokenizer
from tests.support.hub import MODEL, running_hub
from tests.support.published_chats import byte_level, ranks_of, write_ranks

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2669283096\n"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def plan(model=MODEL, **flags):
    return plan_launches(str(model), Settings(device="cpu", **flags))[1]


def test_a_revision_is_resolved_to_its_commit(hub, granite, llama):
    main, tag = hub.push(granite), hub.push(llama, "v1")
    assert [plan(revision=r).model.revision for r in (None, "v1", main)] == [main, tag, main]
    drafter = Path(plan(draft_model=MODEL, draft_revision="v1").drafter.folder)
    assert (drafter / "model.safetensors").read_bytes() == hub.commits[tag]["model.safetensors"]
    assert plan(granite).model.revision == ""
    with pytest.raises(StartupError, match="--revision is for a hub id"):
        plan(granite, revision="v1")


def test_a_tiktoken_vocabulary_is_downloaded(hub, granite_copy):
    (granite_copy / "tokenizer.json").unlink()
    write_ranks(granite_copy, ranks := ranks_of(byte_level()), ["[EOS]"])
    hub.push(granite_copy)
    model = plan().model
    assert Tokenizer(Path(model.folder)).encode("[EOS]") == [len(ranks)] == model.eos_ids[1:]


def test_a_cache_that_was_filled_by_commit_serves_offline(hub, granite, monkeypatch):
    plan(revision=(commit := hub.push(granite)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert plan(revision=commit).model.revision == commit
    with pytest.raises(StartupError, match=f"give --revision a commit that it has: {commit}$"):
        plan()


def test_the_hubs_refusals_say_what_to_do(hub, granite):
    hub.push(granite)
    with pytest.raises(StartupError, match=r"--revision v9: .* no such branch"):
        plan(revision="v9")
    with pytest.raises(StartupError, match="if it is private, set HF_TOKEN"):
        plan("tests/absent")
    hub.gated = True
    with pytest.raises(StartupError, match=r"is gated: accept its terms .* HF_TOKEN"):
        plan()


def test_another_cache_and_no_bar_among_json_logs(hub, granite, tmp_path, capfd):
    hub.push(granite)
    try:
        folder = Path(plan(download_dir=str(tmp_path / "other"), log_format="json").model.folder)
    finally:
        enable_progress_bars()
    assert (folder / "model.safetensors").resolve().is_relative_to(tmp_path / "other")
    assert not capfd.readouterr().err


def test_an_adapter_gets_the_hint_to_merge_it(hub, granite_copy, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    for folder in adapter, granite_copy:
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (adapter / "adapter_model.safetensors").write_text("unread")
    hub.push(adapter)
    for model in adapter, MODEL:
        with pytest.raises(StartupError, match=r"PEFT adapter.*merge the adapter"):
            plan(model)
    assert plan(granite_copy).model.digest


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_git_lfs_pointer(granite_copy, name, line_end):
    (granite_copy / name).write_text(POINTER, newline=line_end)
    with pytest.raises(StartupError, match=f"{name} is a Git LFS pointer.*`git lfs pull`"):
        plan(granite_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_small_files_as_a_windows_editor_saves_them(granite, granite_copy, encoding):
    for path in [*granite_copy.glob("*.json"), *granite_copy.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    model = plan(granite_copy).model
    assert model.eos_ids == plan(granite).model.eos_ids
    assert ChatTemplate(granite_copy).source == ChatTemplate(granite).source
    assert Tokenizer(granite_copy).encode("The dog") == Tokenizer(granite).encode("The dog")
    assert GrammarCompiler(model).compile('start: "a"')


def test_a_template_in_latin_1(granite_copy):
    (granite_copy / "chat_template.jinja").write_text("café", "latin-1")
    with pytest.raises(StartupError, match=r"chat_template\.jinja is not valid UTF-8.*Latin-1"):
        plan(granite_copy)
