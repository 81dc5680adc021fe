"""What a source's text refers to, and which of the files there is the model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.gguf.header import reporting
from ingle.gguf.reader import SHARD_NAME

type Source = str | os.PathLike[str]

DEFAULT_TYPE = "Q8_0"  # for a checkpoint, when the source names none
_PREFERRED_TYPES = ("Q4_K_M", "Q8_0")  # among a repository's files, when the source names none
_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_TYPE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Place(NamedTuple):
    where: Path | str  # something on disk, or a repository on the hub
    quant: str | None


def locate(source: Source) -> Place:
    """What is on disk wins over a repository of the same name."""
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidRequestError(f"a model source must be a path or owner/repo[:QUANT], not {source!r}")
    base, _, quant = text.rpartition(":")
    if not (base and _TYPE_NAME.fullmatch(quant)):
        base, quant = text, ""
    path, folder = (Path(os.path.expanduser(name)) for name in (text, base))  # noqa: PTH111 (Path's own can raise)
    with reporting(path):
        if path.exists():
            return Place(path, None)
        if folder.is_dir():
            return Place(folder, quant)
    if isinstance(source, str) and _REPOSITORY.fullmatch(base) and not base.endswith(".gguf"):
        return Place(base, quant or None)
    raise ModelFileError(f"there is no file or folder {text}")


def is_checkpoint(names: list[str]) -> bool:
    return "config.json" in names and any(name.endswith(".safetensors") for name in names)


def first_shards(names: Iterable[str]) -> list[str]:
    """The GGUF files that are models: not later shards, image projectors or importance matrices."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not re.search(r"^\.|mmproj|^imatrix|imatrix\.gguf$", PurePosixPath(name).name.lower())
        and not ((shard := SHARD_NAME.fullmatch(name)) and int(shard["number"]) != 1)
    )


def matching(names: list[str], quant: str) -> list[str]:
    """Those named exactly so, or else with `quant` as a whole part of the name: Q4_K does not pick Q4_K_M."""
    part = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    models = first_shards(names)
    return [name for name in models if PurePosixPath(name).name == quant] or list(filter(part.search, models))


def choose(names: list[str], quant: str | None, place: str) -> list[str]:
    """All the shards of the one model that is meant, in order."""
    models = first_shards(names)
    if quant:
        chosen = matching(names, quant)
    else:
        preferred = (found for kind in _PREFERRED_TYPES if (found := matching(names, kind)))
        chosen = next(preferred, models) if len({_family(name) for name in models}) == 1 else models
    if len(chosen) != 1:
        problem = "several models" if chosen else f"no {quant} file"
        raise ModelFileError(f"{place} has {problem}; add :QUANT or :FILE to pick from {', '.join(chosen or models)}")
    shard = SHARD_NAME.fullmatch(chosen[0])
    if not shard:
        return chosen
    return sorted(name for name in names if (other := SHARD_NAME.fullmatch(name)) and other["stem"] == shard["stem"])


def _family(name: str) -> str:
    """A file's name up to its tensor type."""
    return re.split(r"[-._](?:ud-)?(?:[ipt]*q\d|b?fp?\d\d|[a-z]{2}fp4)", PurePosixPath(name).name.lower())[0]
