"""Finds a model's files, in a folder or on the Hugging Face hub, and explains refusals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from paceline.cluster.planning.settings import LogFormat, Settings
from paceline.common.errors import StartupError
from paceline.common.files import DESCRIPTION_FILES, read_json, special_token_texts
from paceline.proto.control_pb2 import Model
from paceline.router.frontend.formats.registry import choose_format
from paceline.router.frontend.formats.template import ChatTemplate
from paceline.router.frontend.formats.tokenizer import read_added_tokens
from paceline.worker.config.shards import INDEX, shard_names, stamp_files

_SET_TOKEN = "set HF_TOKEN to a token that may read it"
SMALL_FILES = (*DESCRIPTION_FILES, INDEX)
MERGE_IT = "LoRA is not supported; merge the adapter into the weights, and serve that folder"
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Hub:
    """Downloads from the hub. A field that is None is left to the hub client's own variables."""

    cache: Path | None = None
    token: str | None = field(default=None, repr=False)
    shows_bars: bool = True

    @classmethod
    def of(cls, settings: Settings) -> Self:
        cache = Path(settings.download_dir).expanduser() if settings.download_dir else None
        return cls(cache, settings.hf_token, settings.log_format is LogFormat.TEXT)

    def download(
        self, model: str, files: Sequence[str], revision: str | None, flag: str = "--revision"
    ) -> Path:
        """Returns the folder of the commit that `revision` names now. Errors blame `flag`."""
        # Slow to import, and folders do not need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if not self.shows_bars:
            disable_progress_bars()
        try:
            folder = snapshot_download(
                model,
                revision=revision,
                allow_patterns=list(files),
                cache_dir=self.cache,
                token=self.token,
            )
        except Exception as error:  # the hub client raises its HTTP library's errors too
            raise StartupError(_explain(error, model, revision, flag, self.cache)) from None
        return Path(folder)


_USUAL_HUB = Hub()


def fetch_description(
    model: str, revision: str | None = None, hub: Hub = _USUAL_HUB, flag: str = "--revision"
) -> Path:
    """Fetches everything but the weights, so that a bad choice costs no long download."""
    if not _is_folder(model):
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise StartupError(f"{model} is not a folder")
        folder = hub.download(model, [*SMALL_FILES, _ADAPTER_CONFIG], revision, flag)
    elif revision:
        raise StartupError(f"{flag} is for a hub id, and {model} is a folder")
    else:
        folder = Path(model).expanduser().resolve()
    refuse_an_adapter(folder)
    return folder


def refuse_an_adapter(folder: Path) -> None:
    """A merged model may have kept its adapter's config, but it has weights of its own too."""
    if not (folder / _ADAPTER_CONFIG).exists() or any(folder.glob("model*.safetensors*")):
        return
    # A hub model's weights have yet to be downloaded.
    if any(folder.glob("adapter_model.*")) or not (folder / "config.json").exists():
        raise StartupError(f"{folder} holds a PEFT adapter. {MERGE_IT} (PEFT's merge_and_unload)")


def commit_of(model: str, folder: Path) -> str:
    """The hub's cache names a folder after its commit. A folder of the user's has none."""
    return "" if _is_folder(model) else folder.name


def needs_weight_files(model: Model) -> bool:
    return model.HasField("speech") or not model.dummy  # a codec is never a dummy


def fetch_weights(model: str, folder: Path, hub: Hub) -> dict[str, str]:
    """Downloads the shards that are missing, and returns the stamps of them all."""
    names = shard_names(folder)
    missing = [name for name in names if not (folder / name).exists()]
    if missing and (commit := commit_of(model, folder)):
        hub.download(model, missing, commit)
    return stamp_files(folder, names)


def describe_model(name: str, folder: Path, vocab_size: int) -> Model:
    added = read_added_tokens(folder, vocab_size)
    chat_format = choose_format(added, ChatTemplate(folder).source)
    return Model(
        name=name,
        folder=str(folder),
        vocab_size=vocab_size,
        eos_ids=_eos_ids(folder, added, vocab_size, chat_format.enders),
        thinking=chat_format.thinking,
        tool_call=chat_format.tool_call,
    )


def _eos_ids(
    folder: Path, added: dict[str, int], vocab_size: int, enders: Sequence[str]
) -> list[int]:
    """Gathers the ids from every place where a checkpoint may declare its end of sequence."""
    ids: set[object] = set()
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json", optional=True)
    for source in (config, config.get("text_config"), generation):
        declared = source.get("eos_token_id") if isinstance(source, dict) else None
        ids.update(declared if isinstance(declared, list) else [declared])
    ids.update(map(added.get, [special_token_texts(folder).get("eos_token", ""), *enders]))
    return sorted(each for each in ids if isinstance(each, int) and 0 <= each < vocab_size)


def _explain(
    error: Exception, model: str, revision: str | None, flag: str, root: Path | None
) -> str:
    from huggingface_hub import constants, errors
    from huggingface_hub.file_download import repo_folder_name

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated: accept its terms on its hub page, and {_SET_TOKEN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{flag} {revision or 'main'}: {model} has no such branch, tag or commit"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{model} is not a folder, nor a model on the hub; if it is private, {_SET_TOKEN}"
    cause = f"{model} is not a folder, and the hub says: {' '.join(str(error).split()):.300}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        # A cache that was filled by commit does not know which one a branch names.
        cache = Path(
            root or constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model")
        )
        commits = sorted(each.name for each in cache.glob("snapshots/*"))
        if (
            commits
            and revision not in commits
            and not (cache / "refs" / (revision or "main")).exists()
        ):
            return (
                f"the hub cannot be reached, and the cache has no {revision or 'main'} of {model}; "
                f"give {flag} a commit that it has: {', '.join(commits)}"
            )
    return cause


def _is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()
