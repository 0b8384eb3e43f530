"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

from paceline.proto.control_pb2 import Model
from paceline.proto.model.files import DESCRIPTION_FILES, read_json, special_token_texts
from paceline.proto.system.errors import StartupError
from paceline.router.formats.registry import choose_format
from paceline.router.formats.template import ChatTemplate
from paceline.router.formats.tokenizer import read_added_tokens
from paceline.worker.spec.shards import INDEX, shard_names


def fetch_description(model: str) -> Path:
    """The folder with everything but the weights, so that a bad choice costs no long download."""
    folder = Path(model).expanduser()
    if not folder.is_dir() and (model.startswith(("/", ".", "~")) or model.count("/") > 1):
        raise StartupError(f"{model} is not a folder")
    return folder.resolve() if folder.is_dir() else _download(model, [*DESCRIPTION_FILES, INDEX])


def fetch_weights(model: str, folder: Path) -> None:
    missing = [name for name in shard_names(folder) if not (folder / name).exists()]
    if missing and not Path(model).expanduser().is_dir():
        _download(model, missing, revision=folder.name)


def _download(model: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        cause = " ".join(str(error).split())[:300]
        raise StartupError(f"{model} is not a folder, and the hub says: {cause}") from None


def describe_model(name: str, folder: Path, vocab_size: int) -> Model:
    added = read_added_tokens(folder, vocab_size)
    chat_format = choose_format(added, ChatTemplate(folder).source)
    return Model(
        name=name,
        folder=str(folder),
        vocab_size=vocab_size,
        eos_ids=_eos_ids(folder, added, vocab_size),
        thinking=chat_format.thinking,
        tool_call=chat_format.tool_call,
    )


def _eos_ids(folder: Path, added: dict[str, int], vocab_size: int) -> list[int]:
    """The union of every place where a checkpoint may declare its end of sequence."""
    ids: set[object] = set()
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json", optional=True)
    for source in (config, config.get("text_config") or {}, generation):
        declared = source.get("eos_token_id")
        ids.update(declared if isinstance(declared, list) else [declared])
    ids.add(added.get(special_token_texts(folder).get("eos_token", "")))
    return sorted(each for each in ids if isinstance(each, int) and 0 <= each < vocab_size)
