"""Owns a runner's sequences, and keeps finished ones so that a later request computes only what is new.

Whether a prefix was cached shows in a reply's counts and timing. So a request matches only its own owner's sequences,
and from anyone else's only a preamble (the system message and tools) that is the same as a whole.
"""

import bisect
import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from ingle.backends.protocol import CacheFull, Runner

MAX_IDLE = 4096
_NEIGHBOURS = 16  # how many sequences on each side of a prompt are asked how far back they can go
_SPARE_TAIL = 64  # an old reply up to this long is overwritten when its prompt comes again without it


@dataclass(frozen=True, order=True, repr=False)
class Key:
    """Keys sort so that the longest shared prefix is a neighbour's."""

    scope: bytes  # stands for the owner and the adapters
    tokens: bytes  # as int32
    preamble: bytes = field(default=b"", compare=False)  # stands for the adapters and the preamble's tokens
    preamble_length: int = field(default=0, compare=False)

    @staticmethod
    def of(tokens: list[int], adapters: Mapping[str, float], owner: str | None, preamble_length: int = 0) -> Key:
        packed, scales = array("i", tokens).tobytes(), ascii(sorted(adapters.items())).encode()
        preamble = hashlib.sha256(scales + packed[: 4 * preamble_length]).digest() if preamble_length else b""
        return Key(hashlib.sha256(scales + ascii(owner).encode()).digest(), packed, preamble, preamble_length)

    def with_tokens(self, tokens: list[int]) -> Key:
        return replace(self, tokens=array("i", tokens).tobytes())

    def common_tokens(self, other: Key) -> int:
        """How many leading tokens the two may share."""
        count = min(len(self.tokens), len(other.tokens)) // 4
        if self.scope != other.scope:
            return min(self.preamble_length, count) if self.preamble == other.preamble else 0
        differs = np.frombuffer(self.tokens, np.int32, count) != np.frombuffer(other.tokens, np.int32, count)
        return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False, repr=False)
class Entry:
    """A sequence whose state covers `tokens[:length]`. While it is in use, its user may append to `tokens`."""

    sequence: int
    adapters: Mapping[str, float]
    tokens: list[int]
    length: int
    prompt_length: int
    key: Key  # of the tokens that others may match: the prompt while in use, all when idle
    pin: Pin | None = None


@dataclass(eq=False)
class Pin:
    """A session's hold on its latest sequence, which others may fork but not alter, and which is evicted last.

    It is only a name. Each activation's cache knows what it holds there, so it cannot name another's sequence.
    """

    closed: bool = False


@dataclass
class Match:
    entry: Entry | None = None
    length: int = 0  # how much of it can be reused
    common: int = 0  # how much of it is the same
    longest_common: int = 0  # with any sequence


class PrefixCache:
    def __init__(self, runner: Runner, shared: bool) -> None:
        """Unless `shared`, only pinned sequences are kept, and each is found only through its pin."""
        self.shared = shared
        self._runner = runner
        self._unpinned: OrderedDict[Entry, None] = OrderedDict()  # least recently used first
        self._pinned: OrderedDict[Entry, None] = OrderedDict()
        self._sorted: list[Entry] = []  # both kinds, by key
        self._by_preamble: defaultdict[bytes, dict[Entry, None]] = defaultdict(dict)  # oldest first
        self._by_pin: dict[Pin, Entry] = {}

    def pinned(self, pin: Pin | None) -> Entry | None:
        return self._by_pin.get(pin) if pin else None

    def match(self, key: Key, limit: int, pin: Pin | None = None, in_use: Iterable[Entry] = ()) -> Match:
        """The best sequence to start from, reusing at most `limit` tokens."""
        best = Match()

        def consider(entry: Entry) -> bool:
            common = min(key.common_tokens(entry.key), entry.length, limit)
            best.longest_common = max(best.longest_common, common)
            if common <= best.length:
                return False
            length = self._runner.reachable(entry.sequence, common)
            if length > best.length and (entry.key.scope == key.scope or length == key.preamble_length):
                best.entry, best.length, best.common = entry, length, common
            return True

        if own := self.pinned(pin):
            consider(own)
        if self.shared:
            for side in self._sides(key):
                all(map(consider, side))  # what they share only shrinks outwards
            if best.length < key.preamble_length:
                for entry in islice(reversed(self._by_preamble.get(key.preamble, {})), _NEIGHBOURS):
                    consider(entry)
        for entry in in_use:
            consider(entry)
        return best

    def acquire(self, tokens: list[int], key: Key, adapters: Mapping[str, float], match: Match) -> Entry:
        """A sequence for `tokens` that starts from the match if there is room for that. May raise `CacheFull`."""
        source, length = match.entry, match.length
        if source is None:
            sequence = self.making_room(lambda: self._runner.create(adapters))
        elif source in self._unpinned and _is_superseded(source, key, match):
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
        entry.key = entry.key.with_tokens(tokens)
        entry.tokens = tokens if pin else []  # only a pinned one may be saved
        if pin:
            self.unpin(pin)
            self._by_pin[pin], entry.pin = entry, pin
        (self._pinned if pin else self._unpinned)[entry] = None
        self._by_preamble[entry.key.preamble][entry] = None
        bisect.insort(self._sorted, entry, key=_key)
        if len(self._unpinned) > MAX_IDLE:
            self.evict()

    def discard(self, entry: Entry) -> None:
        """Frees a sequence that was in use."""
        self._runner.free(entry.sequence)

    def unpin(self, pin: Pin) -> None:
        if entry := self.pinned(pin):
            self._runner.free(self._remove(entry))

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

    def _sides(self, key: Key) -> Iterator[list[Entry]]:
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
        del self._by_preamble[entry.key.preamble][entry]
        if not self._by_preamble[entry.key.preamble]:
            del self._by_preamble[entry.key.preamble]
        if entry.pin:
            del self._by_pin[entry.pin]
        return entry.sequence


def _key(entry: Entry) -> Key:
    return entry.key


def _is_superseded(entry: Entry, key: Key, match: Match) -> bool:
    """Whether the new request repeats its owner's old prompt (whose last token is always computed) and loses little."""
    repeats = entry.key.scope == key.scope and match.common >= min(entry.prompt_length - 1, entry.length)
    return repeats and entry.length - match.common <= _SPARE_TAIL
