"""A checkpoint's JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ingle.base.errors import Error, ModelFileError
from ingle.gguf.header import open_file, reporting
from ingle.gguf.metadata import Metadata

MAX_DOCUMENT_BYTES = 256 << 20

type Keys = dict[str, Any]  # GGUF keys; a Python int is written as uint32, a float as float32, and None is left out


def read_text(path: Path) -> str:
    with open_file(path) as stream, reporting(path), understanding(path):
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise ModelFileError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES} bytes")
        return stream.readall().decode("utf-8-sig").replace("\r\n", "\n")


def read_object(path: Path, required: bool = True) -> dict[str, Any]:
    """The members that are not null."""
    if not required and not path.exists():
        return {}
    with understanding(path):
        return {key: value for key, value in json.loads(read_text(path)).items() if value is not None}


class Config(Metadata):
    """A JSON object's members that are not null, with getters that check them."""

    def __init__(self, values: dict[str, Any], owner: Path) -> None:
        super().__init__({key: value for key, value in values.items() if value is not None}, str(owner))

    def size(self, key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
        size = self.integer(key) if default is None else self.integer(key, default)
        if not 0 < size <= limit:
            raise ModelFileError(f"{key} in {self._owner} must be from 1 to {limit}, not {size}")
        return size

    def listed(self, key: str) -> list[Any]:
        """Empty if the key is absent."""
        items: list[Any] = self._checked(key, [], "a list", list)
        return items


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Reports a document whose structure is not what the block takes it to be."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ModelFileError(f"cannot understand {path}: {type(error).__name__}: {error}") from error
