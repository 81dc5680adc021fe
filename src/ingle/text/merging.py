"""The rule that BPE and SentencePiece share: keep joining the best-ranked pair of neighbours, leftmost first."""

import heapq
from array import array
from collections.abc import Mapping
from itertools import pairwise

_SHORT = 64  # up to this many symbols, scanning a list beats keeping a heap
_NEVER = (1 << 30) - 1  # worse than any rank


def merge(symbols: list[bytes], ranks: Mapping[bytes, int], glue: bytes) -> list[bytes]:
    """A pair is looked up in `ranks` as left + glue + right, and the lowest rank is best. Consumes `symbols`."""
    rank = ranks.get
    pairs = [rank(left + glue + right, _NEVER) for left, right in pairwise(symbols)]
    if len(symbols) > _SHORT:
        return _merge_long(symbols, pairs, ranks, glue)
    while pairs and (best := min(pairs)) < _NEVER:
        at = pairs.index(best)
        symbols[at] = joined = symbols[at] + symbols.pop(at + 1)
        del pairs[at]
        if at:
            pairs[at - 1] = rank(symbols[at - 1] + glue + joined, _NEVER)
        if at < len(pairs):
            pairs[at] = rank(joined + glue + symbols[at + 1], _NEVER)
    return symbols


def _merge_long(symbols: list[bytes], pairs: list[int], ranks: Mapping[bytes, int], glue: bytes) -> list[bytes]:
    """Symbols keep their places and are linked to their neighbours. `pairs[i]` ranks symbol i with the one after."""
    rank, end = ranks.get, len(symbols)
    before, after = array("q", range(-1, end)), array("q", range(1, end + 1))
    pairs.append(_NEVER)
    queue = [value * end + at for at, value in enumerate(pairs) if value < _NEVER]  # half the size of tuples
    heapq.heapify(queue)
    while queue:
        value, at = divmod(heapq.heappop(queue), end)
        if pairs[at] != value:  # the pair has changed since it was queued
            continue
        absorbed = after[at]
        symbols[at] += symbols[absorbed]
        symbols[absorbed], pairs[absorbed], pairs[at] = b"", _NEVER, _NEVER
        after[at] = after[absorbed]
        before[after[at]] = at
        for left in (before[at], at):
            if left >= 0 and after[left] < end:
                pairs[left] = value = rank(symbols[left] + glue + symbols[after[left]], _NEVER)
                if value < _NEVER:
                    heapq.heappush(queue, value * end + left)
    return [symbol for symbol in symbols if symbol]
