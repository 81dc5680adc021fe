"""Finds the GGUF file that a source names, downloading and converting it the first time.

The libraries that download and convert are slow to import, so they are loaded only when there is such work.
"""

import hashlib
import logging
import os
from pathlib import Path

from ingle.base.errors import ModelFileError
from ingle.base.storage import replacing
from ingle.gguf.conversions import converted, is_sound, models_dir, read_receipt
from ingle.gguf.digests import file_digest
from ingle.gguf.header import reporting
from ingle.gguf.naming import DEFAULT_TYPE, Source, choose, first_shards, is_checkpoint, locate, matching

logger = logging.getLogger(__name__)


def resolve(source: Source, progress: bool = False) -> Path:
    """The path of a GGUF file, or of its first shard. `progress` draws bars on standard error."""
    where, quant = locate(source)
    if isinstance(where, str):
        return _from_hub(where, quant, progress)
    with reporting(where):
        if not where.is_dir():
            repair(where, progress)
            return where
        names = [path.name for path in where.iterdir()]
        if first_shards(names):
            return where / choose(names, quant, str(where))[0]
        if not is_checkpoint(names):
            raise ModelFileError(f"{where} holds neither a GGUF file nor a safetensors checkpoint with a config.json")
        return _from_checkpoint(where, (quant or DEFAULT_TYPE).upper(), progress)


def repair(path: Path, progress: bool = False) -> None:
    """If `path` is a conversion in the cache that has been damaged, makes it again."""
    if path.is_relative_to(models_dir()) and (receipt := read_receipt(path)):
        converted(path, lambda: Path(receipt.checkpoint), path.parent.name, progress)


def _from_checkpoint(folder: Path, kind: str, progress: bool) -> Path:
    folder = folder.resolve()
    patterns = ("*.safetensors", "*.json", "*.jinja", "*/config.json")
    files = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    stamp = _digest([(str(path.relative_to(folder)), file_digest(path)) for path in files])
    target = models_dir() / _digest(folder) / kind / f"{folder.name}-{kind}-{stamp}.gguf"
    return converted(target, lambda: folder, kind, progress)


def _from_hub(repository: str, quant: str | None, progress: bool) -> Path:
    """Once a source has been fetched it is pinned: the hub is not asked for a newer revision."""
    home, kind = models_dir() / repository.replace("/", "--"), (quant or DEFAULT_TYPE).upper()
    target = home / kind / f"{repository.partition('/')[2]}-{kind}.gguf"
    pointer = home / f"{(quant or 'default').upper()}.path"  # names a file in huggingface_hub's own cache
    if target.exists():
        return converted(target, lambda: _fetched_before(repository, target, progress), kind, progress)
    if (known := _follow(pointer)) and is_sound(known):
        return known

    from ingle.gguf import hub

    names = hub.list_files(repository)
    if first_shards(names) and (not is_checkpoint(names) or (quant and matching(names, quant))):
        shards = choose(names, quant, repository)
        path = hub.download(repository, shards, progress) / shards[0]
        _point(pointer, path)
        return path
    return converted(target, lambda: hub.download_checkpoint(repository, names, progress), kind, progress)


def _fetched_before(repository: str, target: Path, progress: bool) -> Path:
    """The checkpoint that `target` was converted from, downloaded again if it has been deleted."""
    from ingle.gguf import hub

    receipt = read_receipt(target)
    folder = Path(receipt.checkpoint) if receipt else hub.cached_snapshot(repository)
    if folder and is_checkpoint([path.name for path in folder.glob("*")]):
        return folder
    revision = folder.name if folder else None  # a snapshot's folder is named for its commit
    return hub.download_checkpoint(repository, hub.list_files(repository, revision), progress, revision)


def _follow(pointer: Path) -> Path | None:
    try:
        return Path(os.fsdecode(pointer.read_bytes().replace(b"\0", b"")))
    except OSError, UnicodeError:
        return None


def _point(pointer: Path, path: Path) -> None:
    try:
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with replacing(pointer) as draft:
            draft.write_bytes(os.fsencode(path))
    except OSError as error:
        logger.warning("cannot write %s (%s), so the hub will be asked again next time", pointer, error.strerror)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
