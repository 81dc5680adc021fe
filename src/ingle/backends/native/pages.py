"""Counted references to pieces of memory, in pools of different sizes that share one budget."""

import heapq
import mmap

import numpy as np
from numpy.typing import NDArray

from ingle.backends.budgets import Budget
from ingle.backends.protocol import CacheFull
from ingle.devices.cpu.memory import HUGE_PAGE, Block, round_up


class PagePool:
    """A page is known by its address. 0 is no page, and holding or releasing it does nothing."""

    def __init__(self, size: int, capacity: int) -> None:
        self.size, self.stride = size, round_up(size, mmap.PAGESIZE)
        self._block = Block(self.stride * capacity)
        self._holders: dict[int, int] = {}
        self._free: list[int] = []  # a heap: the lowest addresses are reused first
        self._untouched = self._reported = self._block.address
        self._returned: set[int] = set()  # free pages whose memory went back to the system

    @property
    def used_bytes(self) -> int:
        return len(self._holders) * self.stride

    @property
    def committed_bytes(self) -> int:
        return self._untouched - self._block.address - len(self._returned) * self.stride

    def take(self) -> int:
        """Its contents are whatever they were."""
        if not self._free:
            self._free.append(self._untouched)
            self._untouched += self.stride
        page = heapq.heappop(self._free)
        self._returned.discard(page)
        self._holders[page] = 1
        return page

    def fresh_memory(self) -> tuple[int, int]:
        """The address and number of the huge pages that have come into use since the last call."""
        start, self._reported = self._reported, round_up(self._untouched, HUGE_PAGE)
        return start, (self._reported - start) // HUGE_PAGE

    def hold(self, *pages: int) -> None:
        for page in filter(None, pages):
            self._holders[page] += 1

    def release(self, *pages: int) -> None:
        for page in filter(None, pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                heapq.heappush(self._free, page)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def contents(self, page: int) -> NDArray[np.uint8]:
        return self._block.bytes[page - self._block.address :][: self.size]

    def return_free_memory(self) -> None:
        for page in set(self._free) - self._returned:
            self._block.discard(page - self._block.address, self.stride)
            self._returned.add(page)


class Pools:
    def __init__(self, budget: Budget, *sizes: int) -> None:
        self.budget = budget
        self.pools = [PagePool(size, size and budget.most // size) for size in sizes]

    def _bytes(self, counts: tuple[int, ...]) -> int:
        return sum(count * pool.stride for count, pool in zip(counts, self.pools, strict=True))

    def has_room(self, *counts: int) -> bool:
        """For that many more pages from each pool."""
        return self._bytes(counts) + sum(pool.used_bytes for pool in self.pools) <= self.budget.limit

    def make_room(self, *counts: int) -> None:
        if not self.has_room(*counts):
            raise CacheFull
        self.budget.committed = sum(pool.committed_bytes for pool in self.pools)
        crowded = self._bytes(counts) + self.budget.committed > self.budget.limit
        if crowded and sum(pool.size > 0 for pool in self.pools) > 1:
            for pool in self.pools:
                pool.return_free_memory()
