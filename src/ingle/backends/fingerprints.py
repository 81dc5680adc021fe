"""What ties saved KV state to the weights, settings and code that computed it."""

import hashlib
from collections.abc import Iterable

from ingle.base.errors import ModelFileError
from ingle.gguf.reader import ModelFile


def state_fingerprint(files: Iterable[ModelFile], *settings: object) -> str:
    """The first call for a file reads all of it, so a runner asks only when state is saved or restored."""
    return hashlib.sha256(ascii(([_content(file) for file in files], settings)).encode()).hexdigest()


def _content(file: ModelFile) -> str:
    try:
        return file.digest()
    except ModelFileError:  # replaced or removed since it was loaded: only a model loaded from that version matches
        return file.fingerprint
