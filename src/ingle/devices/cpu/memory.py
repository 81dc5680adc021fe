"""Memory that is planned first and mapped later, taken from the system as it is touched and given back whole."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ingle.base.errors import OutOfMemoryError

HUGE_PAGE = 2 << 20
SLACK = 4096  # kernels may read whole registers past the end of what they use
_UNRESERVED = getattr(mmap, "MAP_NORESERVE", 0)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Block:
    """Zeroed memory on a huge page's boundary. It is unmapped when the last array on it goes."""

    def __init__(self, size: int) -> None:
        # Unless it is marked as unreserved, a large budget counts as used when the host forks, and the fork fails.
        private: dict[str, Any] = {"flags": mmap.MAP_PRIVATE | _UNRESERVED} if os.name == "posix" else {}
        try:
            mapping = mmap.mmap(-1, round_up(size + SLACK, HUGE_PAGE) + HUGE_PAGE, **private)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(
                f"the system will not reserve {size:,} bytes ({error}); "
                "lower cache_bytes, context_length or batch_size, or raise the limit of `ulimit -v`"
            ) from error
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel built without huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        self._mapping, self._start = mapping, -whole.ctypes.data % HUGE_PAGE
        self.bytes = whole[self._start :][:size]
        self.address: int = self.bytes.ctypes.data

    def discard(self, offset: int, size: int) -> None:
        """Lets the system have some whole pages back, where it can take them."""
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED, self._start + offset, size)

    def lock(self) -> None:
        """Keeps it out of swap."""
        if os.name != "posix":
            raise OutOfMemoryError("mlock is not available on this system; leave it off")
        if ctypes.CDLL(None, use_errno=True).mlock(ctypes.c_void_p(self.address), ctypes.c_size_t(self.bytes.size)):
            reason = os.strerror(ctypes.get_errno())
            raise OutOfMemoryError(
                f"mlock of {self.bytes.size:,} bytes failed ({reason}); raise `ulimit -l`, or leave mlock off"
            )


@dataclass(frozen=True)
class Place:
    """A position in a region, good before the region has any memory."""

    region: Region
    offset: int

    def __add__(self, size: int) -> Place:
        return Place(self.region, self.offset + size)


class Region:
    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> Place:
        place = Place(self, self.size)
        self.size += round_up(size, 64)
        return place


class Memory:
    """A block for each of some regions."""

    def __init__(self, *regions: Region, beside: Memory | None = None) -> None:
        self.blocks: dict[Region, Block] = {region: Block(region.size) for region in regions}
        self.blocks |= beside.blocks if beside else {}

    def address(self, place: Place) -> int:
        return self.blocks[place.region].address + place.offset

    def array(self, place: Place, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self.blocks[place.region].bytes, place.offset)
