"""Where ingle keeps what it can rebuild, and how it writes a file so that no reader sees half of it.

A writer holds a lock on its draft, and the system ends that lock with the process. So a draft that can be locked was
left by a writer that died, and the next write in that folder removes it.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

if sys.platform != "win32":  # there, a file that is open cannot be removed, which serves as the lock
    import fcntl

_SUFFIX = ".ingle.part"


def cache_dir() -> Path:
    return Path(os.environ.get("INGLE_CACHE_DIR") or platformdirs.user_cache_dir("ingle"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty owner-only file that takes the place of `path` if the block ends without an error."""
    _remove_abandoned_drafts(path)
    draft, held = _new_draft(path.parent)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if sys.platform == "win32":
            held.close()
        draft.replace(path)
    finally:
        held.close()
        draft.unlink(missing_ok=True)


def _new_draft(folder: Path) -> tuple[Path, BinaryIO]:
    while True:
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=".", suffix=_SUFFIX)
        draft, held = Path(name), os.fdopen(descriptor, "rb+")
        if sys.platform != "win32":
            with suppress(OSError):  # where nobody can lock, nobody removes drafts either
                fcntl.flock(held, fcntl.LOCK_EX)
        if draft.exists():  # until it was locked, another writer could take it for abandoned
            return draft, held
        held.close()


def _remove_abandoned_drafts(path: Path) -> None:
    # The second form is the name that release 0.1 gave to a draft of `path`.
    ours = re.compile(rf"\.\w+{re.escape(_SUFFIX)}|\.{re.escape(path.name)}\.\w{{8}}\.part")
    for draft in path.parent.glob(".*.part"):
        if ours.fullmatch(draft.name):
            with suppress(OSError):  # in use, gone already, or another user's
                _remove_unless_held(draft)


def _remove_unless_held(draft: Path) -> None:
    if sys.platform == "win32":
        draft.unlink()
    else:
        with draft.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
