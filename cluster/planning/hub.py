"""Downloads from the Hugging Face hub, and says what to do when it refuses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from paceline.cluster.planning.settings import LogFormat, Settings
from paceline.proto.system.errors import StartupError

_SET_TOKEN = "set HF_TOKEN to a token that may read it"


@dataclass(frozen=True)
class Hub:
    """What is None is left to the hub client's own variables."""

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
        """The folder of the commit that `revision` names now. `flag` chooses another."""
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
