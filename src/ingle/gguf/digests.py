"""The hash of a file's whole content, remembered for as long as the file stays untouched."""

import functools
import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from ingle.base.errors import ModelFileError
from ingle.base.storage import cache_dir, replacing
from ingle.gguf.header import open_file, reporting

logger = logging.getLogger(__name__)


class Identity(NamedTuple):
    """One version of one file. A program can put back the modification time, but not the change time."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Self:
        return cls(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(path: Path) -> str:
    with reporting(path):
        return digest_of(Identity.of(path, path.stat()))


@functools.lru_cache(maxsize=1024)
def digest_of(identity: Identity) -> str:
    """The SHA-256 of that version. It is a `ModelFileError` if the file has changed before it was ever hashed."""
    record = cache_dir() / "digests" / hashlib.sha256(os.fsencode(identity.path)).hexdigest()[:32]
    with suppress(OSError, ValueError):
        digest, seal = record.read_text("ascii").split()
        if seal == _seal(identity, digest):
            return digest
    digest = _hash(identity)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        with replacing(record) as draft:
            draft.write_text(f"{digest} {_seal(identity, digest)}\n", "ascii")
    except OSError as error:
        logger.info("cannot write %s (%s), so each process will hash %s", record, error.strerror, identity.path)
    return digest


def _seal(identity: Identity, digest: str) -> str:
    """Fails to match both for another version of the file and for a damaged record."""
    return hashlib.sha256(ascii((identity, digest)).encode()).hexdigest()


def _hash(identity: Identity) -> str:
    # A write within the same tick of the file system's clock would leave the times as they are, so let that tick end.
    tick = 0.02 if identity.changed_ns % 10**9 else 2.0
    if 0 <= (age := time.time() - identity.changed_ns / 1e9) < tick:
        time.sleep(tick - age)
    with open_file(identity.path) as stream, reporting(identity.path):

        def require_same() -> None:
            if Identity.of(identity.path, os.fstat(stream.fileno())) != identity:
                raise ModelFileError(f"{identity.path} changed while it was being read")

        require_same()
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        require_same()
    return digest
