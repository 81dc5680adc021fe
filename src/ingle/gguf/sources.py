"""Finds the GGUF file that a source names, downloading and converting it the first time.

The libraries that download and convert are slow to import, so they are loaded only when there is such work.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ingle.errors import Error, ModelFileError
from ingle.gguf.header import reporting
from ingle.gguf.naming import DEFAULT_TYPE, Source, choose, first_shards, is_checkpoint, locate, matching
from ingle.gguf.reader import ModelFile
from ingle.storage import cache_dir, replacing

_CONVERTER_VERSION = "v1"  # a new value makes every checkpoint convert again

logger = logging.getLogger(__name__)


def resolve(source: Source, progress: bool = False) -> Path:
    """The path of a GGUF file, or of its first shard. `progress` draws bars on standard error."""
    where, quant = locate(source)
    if isinstance(where, str):
        return _from_hub(where, quant, progress)
    with reporting(where):
        if not where.is_dir():
            return where
        names = [path.name for path in where.iterdir()]
        if first_shards(names):
            return where / choose(names, quant, str(where))[0]
        if not is_checkpoint(names):
            raise ModelFileError(f"{where} holds neither a GGUF file nor a safetensors checkpoint with a config.json")
        return _from_checkpoint(where, (quant or DEFAULT_TYPE).upper(), progress)


def _from_checkpoint(folder: Path, kind: str, progress: bool) -> Path:
    folder = folder.resolve()
    files = sorted(
        path for pattern in ("*.safetensors", "*.json", "*.jinja", "*/config.json") for path in folder.glob(pattern)
    )
    stamp = _digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    target = _models_dir() / _digest(folder) / kind / f"{folder.name}-{kind}-{stamp}.gguf"
    return _converted(target, lambda: folder, kind, progress)


def _from_hub(repository: str, quant: str | None, progress: bool) -> Path:
    """Once a source has been fetched it is pinned: the hub is not asked about it again."""
    home, kind = _models_dir() / repository.replace("/", "--"), (quant or DEFAULT_TYPE).upper()
    target = home / kind / f"{repository.partition('/')[2]}-{kind}.gguf"
    pointer = home / f"{(quant or 'default').upper()}.path"  # names a file in huggingface_hub's own cache
    for known in (target, _follow(pointer)):
        if known and _is_sound(known):
            return known

    from ingle.gguf import hub

    names = hub.list_files(repository)
    if first_shards(names) and (not is_checkpoint(names) or (quant and matching(names, quant))):
        shards = choose(names, quant, repository)
        path = hub.download(repository, shards, progress) / shards[0]
        _point(pointer, path)
        return path
    return _converted(target, lambda: hub.download_checkpoint(repository, names, progress), kind, progress)


def _converted(target: Path, checkpoint: Callable[[], Path], kind: str, progress: bool) -> Path:
    """`target`, converted unless it is there already. Its folder holds one model, and belongs to the lock's holder."""
    if _is_sound(target):
        return target

    from filelock import FileLock

    from ingle.gguf import convert

    convert.check_type(kind)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name("lock")):
            if not _is_sound(target):  # another process may have done it while this one waited
                for leftover in (*target.parent.glob("*.gguf"), *target.parent.glob(".*.part")):
                    leftover.unlink()
                convert.convert(checkpoint(), target, kind, progress)
    except OSError as error:
        raise ModelFileError(
            f"cannot keep the converted model in {target.parent}: {error.strerror or error}; "
            "set INGLE_CACHE_DIR to a folder with room that you can write to"
        ) from error
    return target


def _is_sound(path: Path) -> bool:
    try:
        with ModelFile(path):
            return True
    except Error:
        return False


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


def _models_dir() -> Path:
    return cache_dir() / "models" / _CONVERTER_VERSION


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
