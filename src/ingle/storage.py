"""Where ingle keeps what it can rebuild, and how it writes a file so that no reader sees half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    return Path(os.environ.get("INGLE_CACHE_DIR") or platformdirs.user_cache_dir("ingle"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty owner-only file that takes the place of `path` if the block ends without an error."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".part")
    os.close(descriptor)
    draft = Path(name)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
