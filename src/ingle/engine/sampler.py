"""From one row of logits to one token: bias, penalties, top-k, top-p, min-p, temperature, draw.

The vocabulary is never sorted, and the draw depends only on (seed, choice, position), so a token does not depend on
how its row was reached: alone, in a batch, or while checking a draft.

A step sweeps the CPU's caches, after which each different NumPy routine costs tens of microseconds just to start.
So the usual case, a short list of candidates, uses three of them and is finished in plain Python.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.base.options import Options

type Row = NDArray[np.float32]
type Ranking = list[tuple[float, int]]  # (logit, token), best first

_LONGEST_RANKING = 256
_LIKELY_NUCLEUS = 64
_BANDS, _BANDS_PER_NAT = 4096, 128
_RUN = 1024
_COLDEST = 1e-10  # any lower temperature would overflow float32, and choose the same token
_WORD = 2**64 - 1


class Sampler:
    def __init__(self, options: Options, seed: int, choice: int) -> None:
        self._options = options
        self._key = _mix(_mix(seed) + choice)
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

    def sample(self, logits: Row, history: Sequence[int], attempt: int = 0) -> int:
        """The token that follows `history`, which includes the prompt. Overwrites `logits`.

        Each `attempt` at one position has a random number of its own.
        """
        options = self._options
        self._adjust(logits, history)
        if options.temperature == 0:
            best = int(logits.argmax())  # finds a NaN if there is one
            _check_peak(logits.item(best))
            return best
        uniform = (_mix(self._key + len(history) + (attempt << 32)) >> 11) / 2**53
        if 0 < options.top_k <= _LONGEST_RANKING:
            return self._draw_from_ranking(largest(logits, options.top_k), uniform)
        return self._draw_from_row(logits, uniform)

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

    def _draw_from_ranking(self, ranking: Ranking, uniform: float, total: float | None = None) -> int:
        """`total` is the weight that top-p is a share of, if that includes tokens outside the ranking."""
        options, peak = self._options, ranking[0][0]
        _check_peak(peak)
        gaps = [logit - peak for logit, _ in ranking]
        if options.top_p < 1:
            mass = list(accumulate(map(math.exp, gaps)))
            del gaps[bisect_left(mass, options.top_p * (total or mass[-1])) + 1 :]
        floor, temperature = math.log(options.min_p) if options.min_p else -math.inf, options.temperature
        mass = list(accumulate([math.exp(gap / temperature) for gap in gaps if gap >= floor]))
        return ranking[bisect_right(mass, uniform * mass[-1])][1]

    def _draw_from_row(self, gaps: Row, uniform: float) -> int:
        """For more candidates than are worth ranking: each filter is a floor under the logits."""
        options, peak = self._options, float(gaps.max())
        _check_peak(peak)
        gaps -= peak
        if 0 < options.top_k < len(gaps):
            gaps[gaps < np.partition(gaps, -options.top_k)[-options.top_k]] = -np.inf
        floor = math.log(options.min_p) if options.min_p else -math.inf
        if options.top_p < 1:
            weights, ranking = np.exp(gaps), largest(gaps, _LIKELY_NUCLEUS)
            total = float(weights.sum())
            if sum(math.exp(gap) for gap, _ in ranking) >= options.top_p * total:
                return self._draw_from_ranking(ranking, uniform, total)
            floor = max(floor, nucleus_floor(gaps, weights, options.top_p * total))
        kept = gaps >= floor
        gaps /= max(options.temperature, _COLDEST)
        np.exp(gaps, out=gaps)
        gaps *= kept
        return _draw(gaps, uniform)


def _mix(value: int) -> int:
    """SplitMix64's output for this counter."""
    value = (value + 1) * 0x9E3779B97F4A7C15 & _WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def largest(logits: Row, count: int) -> Ranking:
    """Reads the row once, as a grid: the `count` largest values lie in the `count` columns with the largest maxima."""
    count = min(count, len(logits))
    grid = logits.reshape(_grid_height(len(logits), count), -1)
    columns = np.maximum.reduce(grid).argpartition(-count)[-count:]
    values = grid.take(columns, 1).ravel()
    places = values.argpartition(-count)[-count:]
    best, starts, width = values.take(places).tolist(), columns.tolist(), grid.shape[1]
    if math.isnan(sum(best)):  # NumPy ranks NaN above everything
        raise non_finite_error()
    tokens = [place // count * width + starts[place % count] for place in places.tolist()]
    return sorted(zip(best, tokens, strict=True), reverse=True)


@lru_cache(maxsize=64)
def _grid_height(size: int, count: int) -> int:
    """The divisor of `size` that leaves the fewest values for the two selections together."""
    heights = (height for height in range(1, min(size // count, 1024) + 1) if size % height == 0)
    return min(heights, key=lambda height: size // height + height * count)


def nucleus_floor(gaps: Row, weights: Row, wanted: float) -> float:
    """The lowest of the fewest best logits whose weights add up to `wanted`. Only its band of a histogram is sorted."""
    bands = np.minimum(gaps * -_BANDS_PER_NAT, _BANDS).astype(np.intp)
    mass = np.bincount(bands, weights).cumsum()
    last = min(int(mass.searchsorted(wanted)), len(mass) - 1)
    edge = np.sort(gaps[bands == last])[::-1]
    place = np.exp(edge).cumsum(dtype=np.float64).searchsorted(wanted - (mass[last - 1] if last else 0))
    return float(edge[min(int(place), len(edge) - 1)])


def _draw(weights: Row, uniform: float) -> int:
    """Inverts the cumulative distribution, first across runs of tokens and then inside one."""
    mass = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)).cumsum(dtype=np.float64)
    target = uniform * mass[-1]
    run = int(mass.searchsorted(target, "right"))
    before = mass[run - 1] if run else 0
    share = min((target - before) / (mass[run] - before), 1 - 2**-53)
    mass = weights[run * _RUN :][:_RUN].cumsum(dtype=np.float64)
    return run * _RUN + int(mass.searchsorted(share * mass[-1], "right"))


def discourage(logits: Row, tokens: Iterable[int]) -> None:
    """Forbids these tokens, unless nothing else is allowed."""
    ids = np.fromiter(tokens, np.intp)
    kept = logits[ids]
    logits[ids] = -np.inf
    if logits.max() == -np.inf:
        logits[ids] = kept


def log_probabilities(logits: Row) -> Row:
    peak = float(logits.max())
    if not math.isfinite(peak):
        raise non_finite_error()
    gaps = logits - peak
    gaps -= math.log(np.exp(gaps).sum())
    return gaps


def non_finite_error() -> ModelFileError:
    return ModelFileError("the model produced NaN or infinite values; its weights or a LoRA adapter are damaged")


def _check_peak(peak: float) -> None:
    if peak == -math.inf:
        raise InvalidRequestError("the constraint and logit_bias together leave no token to choose")
    if not math.isfinite(peak):
        raise non_finite_error()
