"""Downloads from the Hugging Face hub into huggingface_hub's own cache, which also answers when offline."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ingle.base.errors import ModelFileError
from ingle.gguf.checkpoint.network import read_network
from ingle.gguf.naming import is_checkpoint

_CHECKPOINT_FILE = re.compile(r"[^/]*\.json|chat_template\.jinja|model[^/]*\.safetensors|\d+_Pooling/config\.json")
_HTTP_ERROR = errors.HTTPError  # type: ignore[attr-defined]  # the base of all that its HTTP client raises


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def list_files(repository: str, revision: str | None = None) -> list[str]:
    with _reporting(repository):
        try:
            return huggingface_hub.list_repo_files(repository, revision=revision)
        except (OSError, _HTTP_ERROR) as unreachable:
            try:
                return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=revision)]
            except errors.CachedRepoTreeNotFoundError:
                raise unreachable from None


def cached_snapshot(repository: str) -> Path | None:
    """The folder of the checkpoint that was last downloaded, without asking the hub."""
    config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def download(repository: str, names: list[str], progress: bool, revision: str | None = None) -> Path:
    """The folder that now holds these files."""
    with _reporting(repository):
        patterns = [glob.escape(name) for name in names]
        bars = None if progress else _NoBar
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=bars)
        )


def download_checkpoint(repository: str, names: list[str], progress: bool, revision: str | None = None) -> Path:
    wanted = list(filter(_CHECKPOINT_FILE.fullmatch, names))
    if not is_checkpoint(wanted):
        raise ModelFileError(f"{repository} holds neither a GGUF file nor a safetensors checkpoint with a config.json")
    settings = [name for name in wanted if name.endswith(("config.json", "modules.json"))]
    # Refuses what cannot convert before the weights come.
    read_network(download(repository, settings, progress=False, revision=revision))
    return download(repository, wanted, progress, revision)


@contextmanager
def _reporting(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelFileError(f"{repository} is gated: accept its terms on the hub and run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelFileError(
            f"{repository} is neither a file or folder here nor a repository on the hub that you may read"
        ) from error
    except (OSError, _HTTP_ERROR, errors.XetDownloadError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelFileError(
            f"{repository} is not a file or folder here, and cannot be downloaded: {reason}"
        ) from error
