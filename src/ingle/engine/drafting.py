"""Speculative decoding: drafters guess a choice's next tokens.

A guess is kept only if sampling gives the same token, so none changes a reply.
"""

import sys
import time
from typing import Protocol

from ingle.backends.protocol import CacheFull, Feed, Runner
from ingle.engine.pacing import DraftBudget, Pacing
from ingle.engine.prefix_cache import Entry, Key, PrefixCache

MAX_DRAFT = 24
_SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
# By length of the match: the first estimate of how often the token after it comes again.
_PRIOR_HIT_RATES = (0.0, 0.12, 0.25, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9, 0.9, 0.9, 0.93)
_LONGEST = len(_PRIOR_HIT_RATES) - 1


class Drafter(Protocol):
    """Follows one choice, whose growing list of tokens it was made with."""

    def propose(self, limit: int, budget: DraftBudget) -> list[int]:
        """Up to `limit` next tokens, each of which the budget has admitted."""

    def close(self) -> None:
        """Gives up its memory while the choice is not running. It may be asked to propose again."""


def drafters_for(tokens: list[int], owner: str | None, model: DraftModel | None, target: Pacing) -> list[Drafter]:
    """In the order in which they are asked. The first that proposes anything gives the draft."""
    if model is None:
        return [Lookup(tokens)]
    return [Lookup(tokens, least_chance=0.6), ModelDrafter(model, tokens, owner, target)]


class Lookup:
    """Prompt lookup: proposes what followed the longest earlier occurrence of the latest tokens.

    Its guesses are scored whether or not they were drafted, so it learns for nothing when drafting would pay.
    """

    def __init__(self, tokens: list[int], least_chance: float = 0.0) -> None:
        self._tokens, self._least_chance = tokens, least_chance
        self._text = ""  # a character per token, which makes `str.rfind` the index
        self._source = self._matched = 0  # the `matched` tokens before `source` equal the latest ones
        self._hit_rates = list(_PRIOR_HIT_RATES)

    def propose(self, limit: int, budget: DraftBudget) -> list[int]:
        self._catch_up()
        if self._hit_rates[min(self._matched, _LONGEST)] <= self._least_chance:
            return []
        draft: list[int] = []
        chance, period = 1.0, len(self._tokens) - self._source
        for offset in range(limit):
            chance *= self._hit_rates[min(self._matched + offset, _LONGEST)]
            if not budget.admit(chance):
                break
            draft.append(self._tokens[self._source + offset % period])
        return draft

    def close(self) -> None:
        """It holds no sequence."""

    def _catch_up(self) -> None:
        fresh = self._tokens[len(self._text) :]
        for token in fresh:
            if not self._matched:
                break
            hit, length = self._tokens[self._source] == token, min(self._matched, _LONGEST)
            # Long matches are scored on every token of a copy, and small differences in their rate matter.
            self._hit_rates[length] += (0.04 if length == _LONGEST else 0.1) * (hit - self._hit_rates[length])
            self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
        self._text += "".join([chr(token % sys.maxunicode) for token in fresh])
        if not self._matched:
            self._search()

    def _search(self) -> None:
        end = len(self._text) - 1
        for length in _SUFFIX_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                return
            end = start + length  # a longer match cannot end later than the latest shorter one
            self._source, self._matched = end, length


class DraftModel:
    """A smaller model with the same vocabulary, and what one of its steps costs."""

    def __init__(self, runner: Runner, vocab_size: int, shared: bool) -> None:
        self.runner, self.vocab_size = runner, vocab_size
        self.cache = PrefixCache(runner, shared)
        self.pacing = Pacing(runner.batch_size)


class ModelDrafter:
    """Follows one choice on the draft model."""

    _RETRY_GAIN = 0.004  # per step without a draft, so that a low acceptance rate or a high cost is tested again

    def __init__(self, model: DraftModel, tokens: list[int], owner: str | None, target: Pacing) -> None:
        self._model, self._tokens, self._owner, self._target = model, tokens, owner, target
        self._entry: Entry | None = None
        self._draft: list[int] = []
        self._draft_start = 0
        self._hit_rate = 0.7

    def propose(self, limit: int, budget: DraftBudget) -> list[int]:
        self._score_last_draft()
        limit = min(limit, self._model.runner.context_length - len(self._tokens))
        cost = self._model.pacing.unit_seconds / self._target.unit_seconds if self._target.unit_seconds else 0.0
        count = 0
        while count < limit and budget.admit(self._hit_rate ** (count + 1), cost):
            count += 1
        if not count:
            self._hit_rate += self._RETRY_GAIN * (1 - self._hit_rate)
            self._model.pacing.unit_seconds *= 1 - self._RETRY_GAIN
            return []
        self._draft_start = len(self._tokens)
        try:
            self._extend_draft(count)
        except CacheFull:
            self.close()
        return self._draft

    def close(self) -> None:
        if self._entry:
            self._score_last_draft()
            self._model.cache.keep(self._entry)
        self._entry = None

    def _score_last_draft(self) -> None:
        """Learns from the last draft, and takes its rejected part out of the sequence."""
        if not self._draft:
            return
        agreed = self._draft_start
        for guess, token in zip(self._draft, self._tokens[agreed:], strict=False):
            self._hit_rate += 0.08 * ((guess == token) - self._hit_rate)
            if guess != token:
                break
            agreed += 1
        if self._entry:
            runner, entry = self._model.runner, self._entry
            entry.length = runner.reachable(entry.sequence, min(agreed, entry.length, len(self._tokens) - 1))
            runner.trim(entry.sequence, entry.length)
        self._draft = []

    def _extend_draft(self, count: int) -> None:
        cache, tokens = self._model.cache, self._tokens
        if self._entry is None:
            key = Key.of(tokens, {}, self._owner)
            self._entry = cache.acquire(tokens, key, {}, cache.match(key, len(tokens) - 1))
        entry = self._entry
        behind = len(tokens) - entry.length
        chunk = self._model.pacing.chunk(behind, 0)
        guess = self._step(entry, tokens[entry.length : entry.length + chunk])
        if chunk < behind:  # a long prompt is read over several steps, like the target's
            return
        cache.checkpoint(entry)
        self._draft.append(guess)
        while len(self._draft) < count:
            self._draft.append(self._step(entry, self._draft[-1:]))

    def _step(self, entry: Entry, tokens: list[int]) -> int:
        model = self._model
        tokens = [min(token, model.vocab_size - 1) for token in tokens]  # the target may have more padding tokens
        started = time.perf_counter()
        logits = model.cache.making_room(lambda: model.runner.step([Feed(entry.sequence, tokens, 1)]))
        model.pacing.record(1, len(tokens), time.perf_counter() - started, prefill=len(tokens) > MAX_DRAFT)
        entry.length += len(tokens)
        return int(logits[0, : model.vocab_size].argmax())
