"""Owns a runner's sequences, and keeps finished ones so that a later request computes only what is new."""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ingle.backends.protocol import CacheFull, Runner

MAX_IDLE = 4096
_NEIGHBOURS = 16  # how many sequences on each side of a prompt are asked how far back they can go
_SPARE_TAIL = 64  # an old reply up to this long is overwritten when its prompt comes again without it


@dataclass(eq=False)
class Entry:
    """A sequence whose state covers `tokens[:length]`. While it is in use, its user may append to `tokens`."""

    sequence: int
    adapters: Mapping[str, float]
    tokens: list[int]
    length: int
    prompt_length: int
    key: bytes  # of the tokens that others may match: the prompt while in use, all when idle
    pin: Pin | None = None


@dataclass(eq=False)
class Pin:
    """A session's hold on its latest sequence, which others may fork but not alter, and which is evicted last."""

    entry: Entry | None = None
    closed: bool = False


@dataclass
class Match:
    entry: Entry | None = None
    length: int = 0  # how much of it can be reused
    common: int = 0  # how much of it is the same
    longest_common: int = 0  # with any sequence


def key_of(tokens: list[int], adapters: Mapping[str, float]) -> bytes:
    """Keys sort so that the longest shared prefix is a neighbour's, and those of different adapters share nothing."""
    return repr(sorted(adapters.items())).encode() + b"\0" + array("i", tokens).tobytes()


def common_tokens(key: bytes, other: bytes) -> int:
    start = key.index(0) + 1
    if not other.startswith(key[:start]):
        return 0
    count = (min(len(key), len(other)) - start) // 4
    differs = np.frombuffer(key, np.int32, count, start) != np.frombuffer(other, np.int32, count, start)
    return int(differs.argmax()) if differs.any() else count


class PrefixCache:
    def __init__(self, runner: Runner, shared: bool) -> None:
        """Unless `shared`, only pinned sequences are kept, and each is found only through its pin."""
        self.shared = shared
        self._runner = runner
        self._unpinned: OrderedDict[Entry, None] = OrderedDict()  # least recently used first
        self._pinned: OrderedDict[Entry, None] = OrderedDict()
        self._sorted: list[Entry] = []  # both kinds, by key

    def match(self, key: bytes, limit: int, pin: Pin | None = None, in_use: Iterable[Entry] = ()) -> Match:
        """The best sequence to start from, reusing at most `limit` tokens."""
        best = Match()

        def consider(entry: Entry) -> bool:
            common = min(common_tokens(key, entry.key), entry.length, limit)
            best.longest_common = max(best.longest_common, common)
            if common <= best.length:
                return False
            length = self._runner.reachable(entry.sequence, common)
            if length > best.length:
                best.entry, best.length, best.common = entry, length, common
            return True

        if pin and pin.entry:
            consider(pin.entry)
        if self.shared:
            for side in self._sides(key):
                all(map(consider, side))  # what they share only shrinks outwards
        for entry in in_use:
            consider(entry)
        return best

    def acquire(self, tokens: list[int], key: bytes, adapters: Mapping[str, float], match: Match) -> Entry:
        """A sequence for `tokens` that starts from the match if there is room for that. May raise `CacheFull`."""
        source, length = match.entry, match.length
        if source is None:
            sequence = self.making_room(lambda: self._runner.create(adapters))
        elif source in self._unpinned and _is_superseded(source, match):
            sequence = self._take_over(source, length)
        else:  # the fork carries on the part that was used, so the source counts as no more recent
            try:
                sequence = self.making_room(lambda: self._runner.fork(source.sequence, length), spare=source)
            except CacheFull:
                if source not in self._unpinned and source not in self._pinned:
                    raise
                sequence = self._take_over(source, length)
        return Entry(sequence, adapters, tokens, length, len(tokens), key)

    def keep(self, entry: Entry, pin: Pin | None = None) -> None:
        """Takes back a sequence that is no longer in use."""
        if (pin.closed if pin else not self.shared) or not entry.length:
            self.discard(entry)
            return
        tokens = entry.tokens[: entry.length]
        entry.key = key_of(tokens, entry.adapters)
        entry.tokens = tokens if pin else []  # only a pinned one may be saved
        if pin:
            self.unpin(pin)
            pin.entry, entry.pin = entry, pin
        (self._pinned if pin else self._unpinned)[entry] = None
        bisect.insort(self._sorted, entry, key=_key)
        if len(self._unpinned) > MAX_IDLE:
            self.evict()

    def discard(self, entry: Entry) -> None:
        """Frees a sequence that was in use."""
        self._runner.free(entry.sequence)

    def unpin(self, pin: Pin) -> None:
        if pin.entry:
            self._runner.free(self._remove(pin.entry))

    def checkpoint(self, entry: Entry) -> None:
        if not self._runner.rewinds_anywhere:
            with suppress(CacheFull):  # a checkpoint only saves time
                self.making_room(lambda: self._runner.checkpoint(entry.sequence))

    def making_room[T](self, call: Callable[[], T], spare: Entry | None = None) -> T:
        """Makes a call on the runner, evicting until it fits. Raises `CacheFull` when nothing is left to evict."""
        while True:
            try:
                return call()
            except CacheFull:
                if not self.evict(spare):
                    raise

    def evict(self, spare: Entry | None = None) -> bool:
        oldest = next((entry for kind in (self._unpinned, self._pinned) for entry in kind if entry is not spare), None)
        if oldest:
            self._runner.free(self._remove(oldest))
        return oldest is not None

    def forget_pins(self) -> None:
        """For when the runner closes: its sequence numbers mean nothing to the next one."""
        for entry in list(self._pinned):
            self._remove(entry)

    def _sides(self, key: bytes) -> Iterator[list[Entry]]:
        middle = bisect.bisect_left(self._sorted, key, key=_key)
        yield self._sorted[max(middle - _NEIGHBOURS, 0) : middle][::-1]
        yield self._sorted[middle : middle + _NEIGHBOURS]

    def _take_over(self, entry: Entry, length: int) -> int:
        if length < entry.length:
            self._runner.trim(entry.sequence, length)
        return self._remove(entry)

    def _remove(self, entry: Entry) -> int:
        del (self._pinned if entry.pin else self._unpinned)[entry]
        del self._sorted[self._sorted.index(entry, bisect.bisect_left(self._sorted, entry.key, key=_key))]
        if entry.pin:
            entry.pin.entry = None
        return entry.sequence


def _key(entry: Entry) -> bytes:
    return entry.key


def _is_superseded(entry: Entry, match: Match) -> bool:
    """Whether the new request repeats the old one's prompt (whose last token is always computed) and loses little."""
    return match.common >= min(entry.prompt_length - 1, entry.length) and entry.length - match.common <= _SPARE_TAIL
