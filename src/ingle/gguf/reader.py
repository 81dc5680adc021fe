"""A model's GGUF file, or all its shards, checked and held open for reading tensors."""

import hashlib
import math
import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ingle.base.errors import ModelFileError, StateError, UnsupportedModelError
from ingle.gguf.digests import Identity, digest_of
from ingle.gguf.header import Header, TensorEntry, open_file, read_header, reporting
from ingle.gguf.metadata import Metadata
from ingle.gguf.types import BY_ID, BY_NAME, TensorType

MAX_SHARDS = 512
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # NumPy order: columns last. No size is 0, and the columns are whole blocks
    type: TensorType
    shard: int
    offset: int  # in the shard's file; the tensor lies wholly inside it and overlaps no other

    @property
    def nbytes(self) -> int:
        return self.type.size_of(math.prod(self.shape))


class ModelFile:
    """Opening parses every header. Tensors are read, never mapped, so a file that shrinks cannot crash the process."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.tensors: dict[str, Tensor] = {}
        self._shards: list[_Shard] = []
        try:
            self.metadata = self._add_shard(self.path)
            self._add_other_shards()
        except BaseException:
            self.close()
            raise
        self.paths = [shard.path for shard in self._shards]
        self.size = sum(shard.size for shard in self._shards)
        self._identities = [shard.identity for shard in self._shards]
        # Equal only for the same files, untouched since. It costs nothing, but a copy has another: see `digest`.
        self.fingerprint = hashlib.sha256(ascii(self._identities).encode()).hexdigest()[:32]

    def digest(self) -> str:
        """A hash of all that the shards held when they were opened, also after `close`. See `digest_of` for errors."""
        return hashlib.sha256(" ".join(map(digest_of, self._identities)).encode()).hexdigest()

    def read_into(self, tensor: Tensor, start: int, buffer: Any) -> None:
        """Fills a writable contiguous buffer with the tensor's bytes from `start`. Any threads may call at once."""
        view = memoryview(buffer).cast("B")
        if start < 0 or start + len(view) > tensor.nbytes:
            raise ValueError(f"bytes {start} to {start + len(view)} are not all inside {tensor.name!r}")
        self._shards[tensor.shard].read_into(tensor.offset + start, view)

    def close(self) -> None:
        for shard in self._shards:
            shard.stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_shard(self, path: Path) -> Metadata:
        shard = _Shard(path)
        self._shards.append(shard)
        header = read_header(shard.stream, path)
        for tensor in _locate(header, shard, len(self._shards) - 1):
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelFileError(f"{path} is damaged: the tensor {tensor.name!r} appears twice")
        return header.metadata

    def _add_other_shards(self) -> None:
        count = self.metadata.integer("split.count", 1)
        if count <= 1:
            return
        if count > MAX_SHARDS:
            raise ModelFileError(f"{self.path} claims {count} shards, and the limit is {MAX_SHARDS}")
        name = SHARD_NAME.fullmatch(self.path.name)
        if not name:
            raise ModelFileError(
                f"{self.path} is one of {count} shards, but is not named NAME-00001-of-{count:05}.gguf"
            )
        paths = [self.path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]
        if self.metadata.integer("split.no") != 0:
            raise ModelFileError(f"{self.path} is not the first shard: open {paths[0].name}")
        for index, path in enumerate(paths[1:], 1):
            metadata = self._add_shard(path)
            if (metadata.integer("split.no", None), metadata.integer("split.count", None)) != (index, count):
                raise ModelFileError(f"{path} is not shard {index + 1} of {count}")
        expected = self.metadata.integer("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            raise ModelFileError(f"the shards of {self.path} hold {len(self.tensors)} tensors, not {expected}")


def content_digest(path: str | os.PathLike[str]) -> str:
    """A hash of a model's whole content, in all its shards. The files are read again only after they change."""
    with ModelFile(path) as file:
        return file.digest()


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream = open_file(path)
        self.identity = Identity.of(path, os.fstat(self.stream.fileno()))
        self.size = self.identity.size
        self._seek_lock = threading.Lock()

    def read_into(self, offset: int, view: memoryview) -> None:
        if self.stream.closed:
            raise StateError(f"{self.path} is closed")
        with reporting(self.path):
            while view and (count := self._read_at(offset, view)):
                offset, view = offset + count, view[count:]
            if view or self._was_written():
                raise ModelFileError(f"{self.path} changed while it was being read")

    def _was_written(self) -> bool:
        """Leaves out the change time, which also moves when another file takes this one's name."""
        status = os.fstat(self.stream.fileno())
        return (status.st_size, status.st_mtime_ns) != (self.size, self.identity.modified_ns)

    def _read_at(self, offset: int, view: memoryview) -> int:
        view = view[: 1 << 30]  # some systems refuse longer reads
        if hasattr(os, "preadv"):
            return os.preadv(self.stream.fileno(), [view], offset)
        with self._seek_lock:
            self.stream.seek(offset)
            return self.stream.readinto(view)


def _locate(header: Header, shard: _Shard, index: int) -> list[Tensor]:
    """The shard's tensors in the header's order, each checked against the room that it has."""
    path = shard.path
    alignment = header.metadata.integer("general.alignment", 32)
    if alignment <= 0 or alignment & (alignment - 1):
        raise ModelFileError(f"{path} is damaged: general.alignment is {alignment}, which is not a power of two")
    data_start = -(-header.size // alignment) * alignment
    offsets = sorted(entry.offset for entry in header.entries)
    if len(set(offsets)) < len(offsets):
        raise ModelFileError(f"{path} is damaged: two tensors start at the same place")
    ends = [*offsets[1:], shard.size - data_start]
    room = {offset: end - offset for offset, end in zip(offsets, ends, strict=False)}
    types = {**BY_ID, 42: _type_42(header.entries, room, alignment)}

    tensors = []
    for name, shape, type_id, offset in header.entries:
        if type_id not in types:
            raise UnsupportedModelError(f"the tensor {name!r} in {path} has the unknown type {type_id}")
        tensor = Tensor(name, shape or (1,), types[type_id], index, data_start + offset)
        if 0 in shape or tensor.shape[-1] % tensor.type.block_size:
            raise ModelFileError(f"{path} is damaged: {name!r} cannot be {tensor.type.name} with the shape {shape}")
        if tensor.offset + tensor.nbytes > shard.size:
            raise ModelFileError(
                f"{path} is truncated: it has {shard.size} bytes, and the tensor {name!r} ends at byte "
                f"{tensor.offset + tensor.nbytes} (an incomplete download?)"
            )
        if offset % alignment or tensor.nbytes > room[offset]:
            raise ModelFileError(f"{path} is damaged: the tensor {name!r} is misaligned or overlaps the next")
        tensors.append(tensor)
    return tensors


def _type_42(entries: list[TensorEntry], room: dict[int, int], alignment: int) -> TensorType:
    """Published files give this id two layouts. The early one is smaller, which shows in the tensors' spacing."""
    current, early = BY_NAME["Q2_0"], BY_NAME["PQ2_0"]
    last = max(room, default=0)
    sizes = [(math.prod(entry.shape), room[entry.offset], entry.offset) for entry in entries if entry.type_id == 42]
    cramped = any(space < current.size_of(values) for values, space, _ in sizes)
    # The last tensor's room ends with the file, so it says nothing reliable unless it is the only witness.
    witnesses = [size for size in sizes if size[2] != last] or sizes
    snug = all(0 <= space - early.size_of(values) < alignment for values, space, _ in witnesses)
    return early if cramped and snug else current
