"""Parses the header of one GGUF file, in time and memory proportional to the bytes that are really there."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ingle.base.errors import ModelFileError, UnsupportedModelError
from ingle.gguf.metadata import Metadata

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_STRINGS = 1 << 22  # in all lists together
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4

_READ_BYTES = 1 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
    (b"<!doctype", "an HTML page: download the file itself, not the page about it"),
    (b"<html", "an HTML page: download the file itself, not the page about it"),
    (b"pk\x03\x04", "a ZIP archive or a PyTorch checkpoint"),
)


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # NumPy order
    type_id: int
    offset: int  # from the start of the data section


class Header(NamedTuple):
    metadata: Metadata
    entries: list[TensorEntry]
    size: int  # the data section starts at the next aligned position


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Reports a failure of the operating system as the model file's."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror or error}") from error


def open_file(path: Path) -> FileIO:
    with reporting(path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelFileError(f"{path} is not a regular file")
        return path.open("rb", buffering=0)


def read_header(stream: FileIO, path: Path, max_bytes: int = MAX_HEADER_BYTES) -> Header:
    with reporting(path):
        return _Parser(stream, path, max_bytes).header()


def read_metadata(path: Path) -> Metadata:
    """The keys of one file, whatever the state of its tensors and of other shards."""
    with open_file(path) as stream:
        return read_header(stream, path).metadata


class _Parser:
    """Reads ahead in chunks rather than mapping the file, which would crash the process if the file shrank."""

    def __init__(self, stream: FileIO, path: Path, max_bytes: int) -> None:
        self._stream, self._path, self._max_bytes = stream, path, max_bytes
        self._file_bytes = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self._window = stream.read(min(_READ_BYTES, max_bytes))
        self._window_start = 0  # in the file
        self._at = 0  # in the window
        self._strings_left = MAX_STRINGS

    def header(self) -> Header:
        self._check_signature()
        tensor_count = self._count("<Q", MAX_TENSORS, "tensors")
        values: dict[str, Any] = {}
        for _ in range(self._count("<Q", MAX_KEYS, "keys")):
            key = self._name()
            if key in values:
                raise self._damaged(f"the key {key!r} appears twice")
            values[key] = self._value(key)
        entries = [self._entry() for _ in range(tensor_count)]
        return Header(Metadata(values), entries, self._window_start + self._at)

    def _check_signature(self) -> None:
        if not self._file_bytes:
            raise ModelFileError(f"{self._path} is empty")
        if self._take(min(4, self._file_bytes)) != b"GGUF":
            start = self._window[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
            known = next((f" but {what}" for prefix, what in _IMPOSTORS if start.startswith(prefix)), "")
            raise ModelFileError(f"{self._path} is not a GGUF file{known}")
        version = self._scalar("<I")
        if version in (2 << 24, 3 << 24):
            raise UnsupportedModelError(f"{self._path} is a big-endian GGUF file")
        if version not in (2, 3):
            raise UnsupportedModelError(f"{self._path} has GGUF version {version}; versions 2 and 3 are supported")

    def _value(self, key: str) -> Any:
        kind = self._scalar("<I")
        if kind == _STRING:
            return self._take(self._scalar("<Q")).decode(errors="replace")
        if kind != _ARRAY:
            return self._scalar(self._layout(kind, key))
        kind = self._scalar("<I")
        if kind == _STRING:
            return self._string_list()
        dtype = np.dtype(self._layout(kind, key))
        return np.frombuffer(self._take(self._scalar("<Q") * dtype.itemsize), dtype)

    def _layout(self, kind: int, key: str) -> str:
        if kind == _ARRAY:
            raise UnsupportedModelError(f"{self._path} has nested arrays under the key {key!r}")
        if kind not in _SCALARS:
            raise self._damaged(f"the key {key!r} has the unknown value type {kind}")
        return _SCALARS[kind]

    def _string_list(self) -> list[bytes]:
        count = self._count("<Q", self._strings_left, "strings")
        self._strings_left -= count
        items: list[bytes] = []
        length_at, append = struct.Struct("<Q").unpack_from, items.append
        while len(items) < count:
            append(self._take(self._scalar("<Q")))
            # Most of a header is vocabulary, so the strings that lie wholly in the window get a loop without calls.
            window, at, last_length = self._window, self._at, len(self._window) - 8
            if at > last_length:
                continue
            for _ in range(count - len(items)):
                end = at + 8 + length_at(window, at)[0]
                if end > last_length:
                    break
                append(window[at + 8 : end])
                at = end
            self._at = at
        return items

    def _entry(self) -> TensorEntry:
        name = self._name()
        sizes = [self._scalar("<Q") for _ in range(self._count("<I", MAX_DIMENSIONS, f"dimensions in {name!r}"))]
        return TensorEntry(name, tuple(reversed(sizes)), self._scalar("<I"), self._scalar("<Q"))

    def _name(self) -> str:
        return self._take(self._count("<Q", MAX_NAME_BYTES, "bytes in a name")).decode(errors="replace")

    def _count(self, layout: str, limit: int, what: str) -> int:
        count: int = self._scalar(layout)
        if count > limit:
            raise self._damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def _scalar(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        if self._at + size > len(self._window):
            self._slide(size)
        self._at += size
        return self._window[self._at - size : self._at]

    def _slide(self, size: int) -> None:
        """Moves the window to the present position and makes it hold at least `size` bytes."""
        start = self._window_start + self._at
        if start + size <= self._file_bytes:
            if start + size > self._max_bytes:
                raise ModelFileError(f"the header of {self._path} is larger than the limit of {self._max_bytes} bytes")
            self._stream.seek(start)
            self._window = self._stream.read(min(max(size, _READ_BYTES), self._max_bytes - start))
            self._window_start, self._at = start, 0
        if self._at + size > len(self._window):
            raise ModelFileError(f"{self._path} is truncated: it ends inside its header (an incomplete download?)")

    def _damaged(self, reason: str) -> ModelFileError:
        return ModelFileError(f"{self._path} is damaged: {reason}")
