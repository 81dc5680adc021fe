"""What steps cost on this machine, learnt by timing them. Timing decides the shape of a step, never its results."""

STEP_SECONDS = 0.22  # how long a prefill chunk may hold up other streams
_SLOWEST_STEP_SECONDS = 1.0  # for a model so slow that chunks within the above would waste most of the arithmetic
_EFFICIENT_CHUNK, _LEAST_CHUNK = 64, 12

MAX_DRAFT_STEP = 64  # tokens in a step that carries drafts
_PRIOR_MARGINAL = 0.08
_LEAST_MARGINAL = 0.02


class Pacing:
    def __init__(self, batch_size: int, chunk_unit: int = 1) -> None:
        self._batch_size, self._unit = batch_size, chunk_unit
        self._efficient = -(-_EFFICIENT_CHUNK // chunk_unit) * chunk_unit
        self.step_tokens = min(self._efficient, batch_size)  # the size that a step with prefill aims for
        self.last_seconds = 0.0
        self.unit_seconds = 0.0  # of a step with one token, at the present contexts
        # marginal[n]: what the token after the first n adds to a step, as a share of a step with one token
        self.marginal = [1.0] + [_PRIOR_MARGINAL] * MAX_DRAFT_STEP
        self._token_seconds = 0.0
        self._last_shape = (0, 0)
        self._steps = 0

    def chunk(self, remaining: int, taken: int) -> int:
        """How many of a prompt's remaining tokens to add to a step that has `taken` already."""
        room = self._batch_size - taken
        wanted = max(self.step_tokens - taken, _LEAST_CHUNK)
        if remaining <= min(wanted + wanted // 4, room):  # a small last chunk would cost a whole pass over the weights
            return remaining
        return min(wanted, room)

    def cost(self, tokens: int) -> float:
        return sum(self.marginal[:tokens])

    def record(self, sequences: int, tokens: int, seconds: float, prefill: bool) -> None:
        if prefill or tokens > MAX_DRAFT_STEP:
            self._last_shape = (0, 0)
            if tokens >= min(self.step_tokens // 2, _EFFICIENT_CHUNK):
                self._resize_chunks(seconds / tokens)
        else:
            self._learn_marginals(sequences, tokens, seconds)
        self.last_seconds = seconds

    def _resize_chunks(self, token_seconds: float) -> None:
        self._token_seconds = (self._token_seconds + token_seconds) / 2 if self._token_seconds else token_seconds
        rate = 1 / max(self._token_seconds, 1e-9)
        tokens = int(max(STEP_SECONDS * rate, min(self._efficient, _SLOWEST_STEP_SECONDS * rate), _LEAST_CHUNK))
        self.step_tokens = min(tokens - tokens % self._unit or tokens, self._batch_size)

    def _learn_marginals(self, sequences: int, tokens: int, seconds: float) -> None:
        """Compares only consecutive steps of the same sequences: context length and machine load then cancel out."""
        last_sequences, last_tokens = self._last_shape
        if sequences == last_sequences and tokens != last_tokens and min(seconds, self.last_seconds) > 0:
            (few, quick), (many, slow) = sorted(((tokens, seconds), (last_tokens, self.last_seconds)))
            expected = self.cost(many)
            surprise = max(-0.5 * expected, min(slow / quick * self.cost(few) - expected, 0.5 * expected))
            change = 0.2 * surprise / (many - few)
            self.marginal[few:many] = [max(_LEAST_MARGINAL, min(old + change, 1.0)) for old in self.marginal[few:many]]
        self._last_shape = (sequences, tokens)
        unit = seconds / self.cost(tokens)
        self.unit_seconds = min(unit, 1.2 * self.unit_seconds or unit)  # one slow step says little
        self._steps += 1
        if self._steps % 256 == 0:  # a size that noise made look too dear would otherwise never be tried again
            self.marginal[1:] = [old + 0.1 * (_PRIOR_MARGINAL - old) for old in self.marginal[1:]]


class DraftBudget:
    """Admits draft tokens to one step for as long as each raises the tokens expected per unit of time."""

    def __init__(self, pacing: Pacing, sequences: int, tokens: int, room: int) -> None:
        self._marginal = pacing.marginal
        self._tokens, self._limit = tokens, min(tokens + room, MAX_DRAFT_STEP)
        self._expected, self._cost = float(sequences), pacing.cost(tokens)

    def admit(self, chance: float, extra_cost: float = 0.0) -> bool:
        """`chance` is that of the token and all drafted before it being accepted."""
        if self._tokens >= self._limit:
            return False
        cost = self._marginal[self._tokens] + extra_cost
        if (chance - 0.05) * self._cost <= cost * self._expected:  # the margin covers drafting and rolling back
            return False
        self._tokens += 1
        self._expected += chance
        self._cost += cost
        return True
