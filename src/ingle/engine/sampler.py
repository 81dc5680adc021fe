"""From one row of logits to one token: bias, penalties, top-k, top-p, min-p, temperature, draw.

The vocabulary is never sorted, and the draw depends only on (seed, choice, position), so a token does not depend on
how its row was reached: alone, in a batch, or while checking a draft.
"""

import hashlib
import math
import struct
from array import array
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from ingle.errors import InvalidRequestError, ModelFileError
from ingle.options import Options

Row = NDArray[np.float32]
Ids = NDArray[np.intp]

_BLOCKS = 1024  # block b holds the tokens whose id is b modulo this, so all maxima come from one vector pass
_LIKELY_NUCLEUS = 256
_BANDS, _BANDS_PER_NAT = 4096, 128


class Sampler:
    def __init__(self, options: Options, seed: int, choice: int) -> None:
        self._options = options
        self._key = struct.pack("<QQ", seed % 2**64, choice)
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)
        self._counts_tokens = bool(options.presence_penalty or options.frequency_penalty)
        # Each distinct generated token has one slot in both arrays.
        self._slots: dict[int, int] = {}
        self._seen, self._penalties = array("i"), array("f")

    def note(self, token: int) -> None:
        """Counts a generated token, sampled or forced, towards the presence and frequency penalties."""
        if not self._counts_tokens:
            return
        slot = self._slots.setdefault(token, len(self._seen))
        if slot == len(self._seen):
            self._seen.append(token)
            self._penalties.append(self._options.presence_penalty)
        self._penalties[slot] += self._options.frequency_penalty

    def sample(self, logits: Row, history: Sequence[int]) -> int:
        """The token that follows `history`, which includes the prompt. Overwrites `logits`."""
        options = self._options
        self._adjust(logits, history)
        best = int(logits.argmax())  # finds a NaN if there is one
        peak = float(logits[best])
        if not math.isfinite(peak):
            _refuse_peak(peak)
        if options.temperature == 0 or options.top_k == 1:
            return best
        ids = self._candidates(logits, peak)
        gaps = (logits if ids is None else logits[ids]) - peak
        drawn = _draw(_weights(gaps, options.temperature), self._uniform(len(history)))
        return drawn if ids is None else int(ids[drawn])

    def _adjust(self, logits: Row, history: Sequence[int]) -> None:
        options = self._options
        if options.logit_bias:
            logits[self._biased] += self._biases
        if options.repeat_penalty != 1 and options.repeat_last_n:
            recent = np.array(history[-options.repeat_last_n :] if options.repeat_last_n > 0 else history)
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / options.repeat_penalty, values * options.repeat_penalty)
        if self._slots:
            logits[np.array(self._seen)] -= np.array(self._penalties)

    def _candidates(self, logits: Row, peak: float) -> Ids | None:
        """The tokens that top-k, top-p and min-p leave; None for all."""
        options = self._options
        ids = None
        if 0 < options.top_k < len(logits):
            ids = largest(logits, options.top_k)
            if options.top_p < 1:
                mass = np.exp(logits[ids] - peak).cumsum()
                ids = ids[: mass.searchsorted(options.top_p * mass[-1]) + 1]
        elif options.top_p < 1:
            ids = _nucleus(logits, peak, options.top_p)
        if options.min_p:
            floor = peak + math.log(options.min_p)
            ids = (logits >= floor).nonzero()[0] if ids is None else ids[logits[ids] >= floor]
        return ids

    def _uniform(self, position: int) -> float:
        digest = hashlib.blake2b(self._key + position.to_bytes(8, "little"), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53


def largest(logits: Row, count: int) -> Ids:
    """The ids of the `count` largest logits above -inf, best first; of equal ones, the lowest id first."""
    if count * 2 <= _BLOCKS <= len(logits):
        ids = _above_block_threshold(logits, count)
    else:
        floor = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
        ids = (logits >= max(floor, np.finfo(np.float32).min)).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _above_block_threshold(logits: Row, count: int) -> Ids:
    """Ascending ids that include the `count` largest: that many blocks reach the threshold, so that many tokens do."""
    whole = len(logits) - len(logits) % _BLOCKS
    grid = logits[:whole].reshape(-1, _BLOCKS)
    maxima = grid.max(axis=0)
    threshold = max(np.partition(maxima, -count)[-count], -3.4e38)  # never admits -inf
    blocks = (maxima >= threshold).nonzero()[0]
    rows, columns = np.divmod((grid.take(blocks, axis=1) >= threshold).ravel().nonzero()[0], len(blocks) or 1)
    return np.concatenate((rows * _BLOCKS + blocks[columns], whole + (logits[whole:] >= threshold).nonzero()[0]))


def _nucleus(logits: Row, peak: float, share: float) -> Ids:
    """The fewest best tokens of the whole vocabulary that hold `share` of the probability."""
    weights = np.exp(logits - peak)
    wanted = share * float(weights.sum())
    ids = largest(logits, _LIKELY_NUCLEUS)
    mass = weights[ids].cumsum(dtype=np.float64)
    if mass[-1] >= wanted:
        return ids[: mass.searchsorted(wanted) + 1]
    # A flat distribution: a histogram finds the band of logits where the nucleus ends, and only that band is sorted.
    bands = np.minimum((peak - logits) * _BANDS_PER_NAT, _BANDS).astype(np.intp)
    mass = np.bincount(bands, weights).cumsum()
    last = min(int(mass.searchsorted(wanted)), len(mass) - 1)
    edge = (bands == last).nonzero()[0]
    edge = edge[(-logits[edge]).argsort(kind="stable")]
    missing = wanted - (mass[last - 1] if last else 0)
    taken = weights[edge].cumsum(dtype=np.float64).searchsorted(missing) + 1
    return np.concatenate(((bands < last).nonzero()[0], edge[:taken]))


def _weights(gaps: Row, temperature: float) -> Row:
    gaps /= max(temperature, 1e-10)  # any colder would overflow float32 and choose the same token
    return np.exp(gaps, out=gaps)


def _draw(weights: Row, uniform: float) -> int:
    """Inverts the cumulative distribution; over a long row, first across runs of tokens and then inside one."""
    start = 0
    if len(weights) > _BLOCKS:
        mass = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCKS)).cumsum(dtype=np.float64)
        target = uniform * mass[-1]
        run = int(mass.searchsorted(target, "right"))
        before = mass[run - 1] if run else 0
        uniform = min((target - before) / (mass[run] - before), 1 - 2**-53)
        start = run * _BLOCKS
        weights = weights[start : start + _BLOCKS]
    mass = weights.cumsum(dtype=np.float64)
    return start + int(mass.searchsorted(uniform * mass[-1], "right"))


def log_probabilities(logits: Row) -> Row:
    peak = float(logits.max())
    if not math.isfinite(peak):
        refuse_non_finite()
    gaps = logits - peak
    gaps -= math.log(np.exp(gaps).sum())
    return gaps


def refuse_non_finite() -> NoReturn:
    raise ModelFileError("the model produced NaN or infinite values; its weights or a LoRA adapter are damaged")


def _refuse_peak(peak: float) -> NoReturn:
    if peak == -math.inf:
        raise InvalidRequestError("the constraint and logit_bias together leave no token to choose")
    refuse_non_finite()
