"""Conversions in the cache. Beside each lies a receipt, which says what made it and what it must hold.

The libraries that convert are slow to import, so they are loaded only when there is such work.
"""

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ingle.base.errors import Error, ModelFileError
from ingle.base.storage import cache_dir, replacing
from ingle.gguf.digests import file_digest
from ingle.gguf.reader import ModelFile

logger = logging.getLogger(__name__)


class Receipt(NamedTuple):
    checkpoint: str  # the folder that was converted
    converter: str
    sha256: str


def models_dir() -> Path:
    return cache_dir() / "models" / "v1"


def read_receipt(target: Path) -> Receipt | None:
    try:
        return Receipt(*map(str, json.loads(target.with_suffix(".receipt").read_bytes())))
    except OSError, ValueError, TypeError:
        return None


def _is_current(target: Path) -> bool:
    """Whether it is, to the byte, what this converter wrote. The file is read only if it has been touched since."""
    receipt = read_receipt(target)
    return receipt is not None and receipt.converter == converter_digest() and _holds(target, receipt)


def converted(target: Path, checkpoint: Callable[[], Path], kind: str, progress: bool) -> Path:
    """`target`, converted unless it is current. Its folder holds one model, and belongs to the lock's holder."""
    if not _is_current(target):
        try:
            _convert(target, checkpoint, kind, progress)
        except ModelFileError as error:
            # An upgrade must not take away a model whose checkpoint is out of reach, or whose cache is read-only.
            receipt = read_receipt(target)
            if not (_holds(target, receipt) if receipt else is_sound(target)):
                raise
            logger.warning("using %s from another release, as it cannot be converted again: %s", target, error)
    return target


def is_sound(path: Path) -> bool:
    """Whether its header can be read, and its tensors are all there."""
    try:
        with ModelFile(path):
            return True
    except Error:
        return False


@functools.cache
def converter_digest() -> str:
    """Changes whenever a checkpoint could convert to something else."""
    package = Path(__file__).parent
    sources = [package / name for name in ("convert.py", "pretokenizers.py", "types.py")]
    sources += sorted(package.glob("checkpoint/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _holds(target: Path, receipt: Receipt) -> bool:
    try:
        return file_digest(target) == receipt.sha256
    except ModelFileError:
        return False


def _convert(target: Path, checkpoint: Callable[[], Path], kind: str, progress: bool) -> None:
    from filelock import FileLock

    from ingle.gguf import convert

    convert.check_type(kind)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name("lock")):
            if _is_current(target):  # another process did it while this one waited
                return
            for leftover in target.parent.iterdir():
                if leftover.suffix in (".gguf", ".receipt", ".part") and leftover.stem != target.stem:
                    leftover.unlink()
            folder = checkpoint()
            convert.convert(folder, target, kind, progress)
            with replacing(target.with_suffix(".receipt")) as draft:
                draft.write_text(json.dumps(Receipt(str(folder), converter_digest(), file_digest(target))))
                draft.chmod(target.stat().st_mode)
    except OSError as error:
        raise ModelFileError(
            f"cannot keep the converted model in {target.parent}: {error.strerror or error}; "
            "set INGLE_CACHE_DIR to a folder with room that you can write to"
        ) from error
