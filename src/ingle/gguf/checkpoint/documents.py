"""A checkpoint's JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ingle.errors import Error, ModelFileError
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


def checked(values: dict[str, Any], owner: Path) -> Metadata:
    return Metadata({key: value for key, value in values.items() if value is not None}, str(owner))


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Reports a document whose structure is not what the block takes it to be."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ModelFileError(f"cannot understand {path}: {type(error).__name__}: {error}") from error
