"""Each sequence's KV pages and recurrent state. Sequences share both, with copy-on-write."""

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ingle.backends.budgets import Budget
from ingle.backends.native.pages import PagePool, Pools
from ingle.backends.protocol import Feed
from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.devices.cpu.attention_layout import PAGE
from ingle.devices.cpu.lowering.attention import erase_unused
from ingle.devices.cpu.lowering.plan import Plan
from ingle.devices.cpu.memory import round_up
from ingle.devices.cpu.records import FeedRecord

MAX_CHECKPOINTS = 4


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class Checkpoint:
    """What later tokens destroy: the sliding window's pages (0 for those behind it), and the recurrent state."""

    window: list[int] = field(default_factory=list)
    state: int = 0


@dataclass
class SequenceState:
    adapters: NDArray[np.float32]  # a scale for each
    length: int = 0
    full: list[int] = field(default_factory=list)  # the page table of the layers with full attention
    now: Checkpoint = field(default_factory=Checkpoint)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)  # by length, oldest first
    drafts: dict[int, int] = field(default_factory=dict)  # recurrent states by length, from the last step
    states: list[int] = field(default_factory=list)  # what the step in hand reads and writes: see `FeedRecord`
    tables: tuple[int, ...] = ()  # addresses of copies of `full`, `now.window` and `states`; empty when stale
    memory: NDArray[np.int64] | None = None  # where those copies are


class Sequences:
    def __init__(self, plan: Plan, budget: Budget) -> None:
        self._pools = Pools(budget, plan.full_page.size, plan.window_page.size, plan.state.size)
        self._full, self._window, self._state = self._pools.pools
        self._plan = plan
        self.rewinds_anywhere = not (self._window.size or self._state.size)
        self.fresh_memory = self._full.fresh_memory
        self._stored: dict[int, SequenceState] = {}
        self._ids = count(1)

    @staticmethod
    def bytes_for_one(plan: Plan, context: int) -> int:
        """The most that one sequence with no checkpoints and no draft can need."""
        windowed = min(pages_for(context), pages_for(plan.window + plan.tokens.capacity) + 1)
        counts = {plan.full_page: pages_for(context), plan.window_page: windowed, plan.state: 1}
        return sum(pages * round_up(region.size, mmap.PAGESIZE) for region, pages in counts.items())

    def __getitem__(self, sequence: int) -> SequenceState:
        if sequence not in self._stored:
            raise InvalidRequestError(f"there is no sequence {sequence}")
        return self._stored[sequence]

    def add(self, stored: SequenceState) -> int:
        self._stored[sequence := next(self._ids)] = stored
        return sequence

    def free(self, sequence: int) -> None:
        self.trim(sequence, 0)
        del self._stored[sequence]

    def checkpoint(self, sequence: int) -> None:
        stored = self[sequence]
        if not self.rewinds_anywhere and stored.length and stored.length not in stored.checkpoints:
            stored.checkpoints[stored.length] = self._share(stored, stored.length)
            if len(stored.checkpoints) > MAX_CHECKPOINTS:
                self._drop_oldest_checkpoint(stored)

    def reachable(self, sequence: int, length: int) -> int:
        stored = self[sequence]
        length = max(0, min(length, stored.length))
        candidates = (length, *stored.drafts, *stored.checkpoints)
        return max((n for n in candidates if n <= length and self._checkpoint_at(stored, n)), default=0)

    def fork(self, sequence: int, length: int) -> int:
        return self.add(self._prefix(sequence, length))

    def trim(self, sequence: int, length: int) -> None:
        stored, self._stored[sequence] = self[sequence], self._prefix(sequence, length)
        self._full.release(*stored.full)
        self._state.release(*stored.drafts.values())
        for checkpoint in (stored.now, *stored.checkpoints.values()):
            self._release(checkpoint)

    def _prefix(self, sequence: int, length: int) -> SequenceState:
        stored = self[sequence]
        if self.reachable(sequence, length) != length:
            raise InvalidRequestError(f"the sequence {sequence} cannot return to the length {length}")
        full = stored.full[: pages_for(length)]
        self._full.hold(*full)
        checkpoints = {n: self._share(stored, n) for n in stored.checkpoints if n <= length}
        return SequenceState(stored.adapters, length, full, self._share(stored, length), checkpoints)

    def _first_window_page(self, length: int) -> int:
        """Of those that the token after `length` others sees."""
        return max(0, length + 1 - self._plan.window) // PAGE

    def _checkpoint_at(self, stored: SequenceState, length: int) -> Checkpoint | None:
        """The window's pages and the recurrent state as they were at `length`, or None if they are gone."""
        if length in stored.checkpoints:
            return stored.checkpoints[length]
        state = stored.now.state if length == stored.length else stored.drafts.get(length, 0)
        if length and self._state.size and not state:
            return None
        first = self._first_window_page(length)
        for checkpoint in (stored.now, *(later for n, later in stored.checkpoints.items() if n > length)):
            if all(visible := checkpoint.window[first : pages_for(length)]):
                return Checkpoint([0] * first + visible if self._window.size else [], state)
        return None

    def _share(self, stored: SequenceState, length: int) -> Checkpoint:
        checkpoint = self._checkpoint_at(stored, length)
        assert checkpoint
        self._window.hold(*checkpoint.window)
        self._state.hold(checkpoint.state)
        return Checkpoint(list(checkpoint.window), checkpoint.state)

    def _release(self, checkpoint: Checkpoint) -> None:
        self._window.release(*checkpoint.window)
        self._state.release(checkpoint.state)

    def _paged(self, stored: SequenceState) -> Iterator[tuple[PagePool, list[int]]]:
        return (pair for pair in ((self._full, stored.full), (self._window, stored.now.window)) if pair[0].size)

    def extend(self, feeds: Sequence[Feed]) -> list[FeedRecord]:
        """Gives each sequence memory of its own for its feed, or raises `CacheFull` having changed none's contents."""
        all_stored = [self[feed.sequence] for feed in feeds]
        if not self.rewinds_anywhere:
            for stored in all_stored:
                self._release_expired(stored)
        while any(needs := self._needs(feeds)) and not self._pools.has_room(*needs):
            # Checkpoints give way only when the caller has no other sequence left to free.
            marked = [stored for stored in all_stored if stored.checkpoints]
            if not marked or len(self._stored) > len(feeds):
                break
            self._drop_oldest_checkpoint(marked[0])
        if any(needs):
            self._pools.make_room(*needs)
        # A shared state is read where it lies, so no sharer may take it for its own until the step is laid out.
        shared = [s.now.state for s in all_stored if s.now.state and self._state.is_shared(s.now.state)]
        self._state.hold(*shared)
        records, row = [], 0
        for feed, stored in zip(feeds, all_stored, strict=True):
            position, tokens = stored.length, len(feed.tokens)
            self._extend(stored, feed)
            full, window, states = stored.tables
            scales = stored.adapters.ctypes.data if stored.adapters.size else 0
            records.append(
                FeedRecord(
                    row, tokens, position, feed.outputs, full_pages=full, window_pages=window, draft=feed.draft,
                    states=states, adapters=scales,
                )
            )  # fmt: skip
            row += tokens
        self._state.release(*shared)
        return records

    def _needs(self, feeds: Sequence[Feed]) -> list[int]:
        """New pages from each pool, at most."""
        needs = dict.fromkeys(self._pools.pools, 0)
        for feed in feeds:
            stored = self._stored[feed.sequence]
            for pool, pages in self._paged(stored):
                copies = bool(stored.length % PAGE) and pool.is_shared(pages[-1])
                needs[pool] += pages_for(stored.length + len(feed.tokens)) - len(pages) + copies
            if self._state.size:
                needs[self._state] += feed.draft + (not stored.now.state or self._state.is_shared(stored.now.state))
        return list(needs.values())

    def _drop_oldest_checkpoint(self, stored: SequenceState) -> None:
        self._release(stored.checkpoints.pop(next(iter(stored.checkpoints))))

    def _release_expired(self, stored: SequenceState) -> None:
        self._state.release(*stored.drafts.values())
        stored.drafts = {}
        window = stored.now.window
        page = min(self._first_window_page(stored.length), len(window)) - 1
        while page >= 0 and window[page]:
            self._window.release(window[page])
            window[page], page = 0, page - 1

    def _extend(self, stored: SequenceState, feed: Feed) -> None:
        length = stored.length + len(feed.tokens)
        for pool, pages in self._paged(stored):
            if stored.length % PAGE and pool.is_shared(shared := pages[-1]):
                pages[-1], stored.tables = pool.take(), ()
                pool.contents(pages[-1])[:] = pool.contents(shared)
                pool.release(shared)
            while len(pages) < pages_for(length):
                pages.append(pool.take())
                stored.tables = ()
        if self._state.size:
            before = stored.now.state
            whole_draft = feed.draft == len(feed.tokens)  # then the state before the feed is the first of the drafts'
            in_place = before and (whole_draft or not self._state.is_shared(before))
            written = [before if in_place else self._state.take(), *(self._state.take() for _ in range(feed.draft))]
            if not in_place:
                self._state.release(before)
            if whole_draft and not before:  # an empty sequence has no state to return to
                self._state.release(written[0])
                written[0] = 0
            stored.drafts = dict(zip(range(length - feed.draft, length), written, strict=False))
            stored.states, stored.now.state, stored.tables = [before, *written], written[-1], ()
        stored.length = length
        if not stored.tables:
            stored.memory = np.array([*stored.full, *stored.now.window, *stored.states], np.int64)
            start = stored.memory.ctypes.data
            stored.tables = start, start + 8 * len(stored.full), start + 8 * (len(stored.full) + len(stored.now.window))

    def snapshot(self, sequence: int) -> bytes:
        stored = self[sequence]
        visible = stored.now.window[self._first_window_page(stored.length) :]
        parts = []
        for pool, pages in ((self._full, stored.full), (self._window, visible)):
            parts += [pool.contents(page) for page in pages]
            if pages and stored.length % PAGE:  # the rest of the last page may be from someone else's conversation
                parts[-1] = parts[-1].copy()
                erase_unused(self._plan, parts[-1], pool is self._window, stored.length % PAGE)
        parts += [self._state.contents(stored.now.state)] if stored.now.state else []
        return b"".join(part.data for part in parts)

    def restore(self, snapshot: bytes, length: int, adapters: NDArray[np.float32]) -> int:
        first = self._first_window_page(length)
        wanted = {self._full: pages_for(length), self._window: pages_for(length) - first, self._state: length > 0}
        counts = {pool: pages if pool.size else 0 for pool, pages in wanted.items()}
        if len(snapshot) != sum(pool.size * pages for pool, pages in counts.items()):
            raise ModelFileError(f"a snapshot of {len(snapshot)} bytes is not that of {length} tokens")
        self._pools.make_room(*counts.values())
        full, window, state = taken = [[pool.take() for _ in range(pages)] for pool, pages in counts.items()]
        rest = np.frombuffer(snapshot, np.uint8)
        for pool, pages in zip(counts, taken, strict=True):
            for page in pages:
                pool.contents(page)[:], rest = rest[: pool.size], rest[pool.size :]
        now = Checkpoint([0] * first + window if self._window.size else [], state[0] if state else 0)
        return self.add(SequenceState(adapters, length, full, now))
