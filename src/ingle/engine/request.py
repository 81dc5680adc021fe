"""A request as the engine sees it: prompt tokens in, and for each choice a growing list of text pieces out.

The engine's thread advances a request and any thread may end it, both under its lock. So a cancel never waits for a
step: the engine finds the request ended when the step returns. Readers need no lock, since pieces are only appended.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ingle.base.errors import Error
from ingle.base.locks import ProcessLock, holding
from ingle.base.options import Options
from ingle.base.reply import Logprob
from ingle.engine.sampler import Row, Sampler, discourage, largest, log_probabilities
from ingle.engine.work import Listeners, Work, call_each
from ingle.text.decoding import TextDecoder
from ingle.text.stops import StopScanner
from ingle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ingle.engine.constraints import Constraint
    from ingle.engine.prefix_cache import Pin

type Ending = Literal["stop", "length", "cancelled"]


class Prompt(NamedTuple):
    """What the engine needs of a prepared request."""

    tokens: Sequence[int]
    new_constraint: Callable[[], Constraint | None]  # each choice takes its own
    keep_control: bool = False  # whether control tokens appear in the text, for a parser to read
    preamble_length: int = 0  # of the system message and tools, which other owners may share as a whole


class Piece(NamedTuple):
    choice: int
    text: str
    tokens: int  # how many the choice has generated, this piece's included
    logprob: Logprob | None = None
    last: bool = False


class Request(Work):
    """It can be ended from the start, and can run once `begin` has given it a prompt."""

    def __init__(self, options: Options, tokenizer: Tokenizer, context_length: int, pin: Pin | None) -> None:
        super().__init__(options.cache_key, options.timeout)
        self.options, self.tokenizer, self.context_length = options, tokenizer, context_length
        self.prompt: list[int] = []
        self.preamble_length = 0
        self.pin = pin  # keeps the first choice's sequence
        self.adapters = {name: scale for name, scale in sorted(options.lora.items()) if scale}
        self.end_ids = tokenizer.end_ids | set(options.stop_token_ids)
        self.lock = ProcessLock()
        self.pieces: list[Piece] = []
        self.error: Error | None = None
        self.on_pieces: Listeners = deque()

        seed = int.from_bytes(os.urandom(8), "little") if options.seed is None else options.seed
        self.choices = [Choice(self, index, seed) for index in range(options.n)]

        self.submitted_at = self.created_at
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.ended_at = self.announced_at = 0.0
        self.cached_tokens = self.draft_proposed = self.draft_accepted = 0
        self.detokenize_time = 0.0

    def begin(self, prompt: Prompt) -> None:
        constraints = [prompt.new_constraint() for _ in self.choices]
        forced = [constraint.forced() if constraint else [] for constraint in constraints]
        self._begin(prompt, constraints, forced)
        call_each(self.on_pieces)

    @holding("lock")  # not around the slow part above, for which a cancel must not wait
    def _begin(self, prompt: Prompt, constraints: list[Constraint | None], forced: list[list[int]]) -> None:
        if not self.done:
            self.prompt, self.preamble_length = list(prompt.tokens), prompt.preamble_length
            self.submitted_at = time.perf_counter()
            for choice in self.choices:
                choice.begin(constraints[choice.index], forced[choice.index], prompt.keep_control)

    def end(self, ending: Ending, error: Error | None = None) -> None:
        """Ends every choice that is still running. Only the first call has any effect."""
        self._finish_choices(ending, error)
        self.announce()

    @holding("lock")
    def _finish_choices(self, ending: Ending, error: Error | None) -> None:
        if not self.done:
            self.error = error
            for choice in self.choices:
                choice.finish(ending)
            self.check_done()  # in case an interrupt cut an earlier call short

    @holding("lock")
    def wait_for_step(self) -> None:
        """Returns once the engine is not in the middle of changing it."""

    def cancel(self, error: Error | None = None) -> None:
        self.end("cancelled", error)

    def announce(self) -> None:
        """Wakes whoever waits. Called without the lock, and when the engine is about to let go of the GIL."""
        call_each(self.on_pieces)
        super().announce()

    def check_done(self) -> None:
        if not self.done and all(choice.ending for choice in self.choices):
            self.ended_at = time.perf_counter()
            self.done = True


class Choice:
    """One of a request's `n` continuations: picks each token, turns it into text and knows when to end."""

    def __init__(self, request: Request, index: int, seed: int) -> None:
        options = request.options
        self.request, self.index = request, index
        self.tokens: list[int] = []
        self.ending: Ending | None = None
        self.truncated = True  # until the model ends its own turn
        self.context_full = False
        self.forced = deque[int]()
        self.last_token_at: float | None = None
        self.later_tokens, self.later_time, self.later_time_squared = 0, 0.0, 0.0
        self._sampler = Sampler(options, seed, index)
        self._constraint: Constraint | None = None
        self._decoder = TextDecoder(request.tokenizer)
        self._stops = StopScanner(options.stop, options.include_stop) if options.stop else None
        self._limit = request.context_length

    def begin(self, constraint: Constraint | None, forced: list[int], keep_control: bool) -> None:
        request = self.request
        self.tokens += request.prompt
        self.forced += forced
        self._constraint, self._decoder = constraint, TextDecoder(request.tokenizer, keep_control)
        self._limit = min(self._limit, len(self.tokens) + (request.options.max_tokens or self._limit))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self._limit - len(self.tokens)

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    def advance(self, logits: Row) -> None:
        """Appends the token that these logits give, then all that the constraint forces after it."""
        if self.request.options.logprobs is not None:  # forced tokens wait for logits of their own
            logprobs = log_probabilities(logits[: self.request.tokenizer.vocab_size])
            token = self.forced.popleft() if self.forced else self._sample(logits)
            self._append(token, self._describe(token, logprobs))
            return
        if not self.forced:
            self._append(self._sample(logits))
        while self.forced and not self.ending:
            self._append(self.forced.popleft())

    def record_time(self, count: int, now: float) -> None:
        """Notes that `count` tokens arrived together; they share the time since the last arrival."""
        if self.last_token_at is not None:
            interval = now - self.last_token_at
            self.later_tokens += count
            self.later_time += interval
            self.later_time_squared += interval * interval / count
        elif self.request.first_token_at is None:
            self.request.first_token_at = now
        self.last_token_at = now

    def finish(self, ending: Ending) -> None:
        """Releases the text that was held back, and ends."""
        if self.ending:
            return
        self.ending = ending
        text = ""
        if self.stop_string is None:
            text = self._decoder.finish()
            if self._stops:
                text = self._stops.push(text) + self._stops.finish()
        self.request.pieces.append(Piece(self.index, text, self.generated, last=True))
        self.request.check_done()

    def _sample(self, logits: Row) -> int:
        logits = logits[: self.request.tokenizer.vocab_size]  # the rest is padding
        if not self._constraint:
            return self._draw(logits, 0)
        attempt = 0
        while not self._constraint.allows(token := self._draw(logits.copy(), attempt)):
            self._constraint.forbid(logits, token)
            attempt += 1
        return token

    def _draw(self, logits: Row, attempt: int) -> int:
        options = self.request.options
        if self.generated < options.min_tokens:
            discourage(logits, self.request.end_ids)
        elif options.ignore_eos and self._constraint:  # a grammar cannot go on past an end token
            discourage(logits, self.request.tokenizer.end_ids)
        return self._sampler.sample(logits, self.tokens, attempt)

    def _append(self, token: int, logprob: Logprob | None = None) -> None:
        request, options = self.request, self.request.options
        self.tokens.append(token)
        self._sampler.note(token)
        ends, shown = False, True
        if token in request.end_ids:
            asked, natural = token in options.stop_token_ids, token in request.tokenizer.end_ids
            ends = asked or not options.ignore_eos or self._constraint is not None
            shown = options.include_stop and not natural
            self.truncated = not ends

        started = time.perf_counter()
        text = self._decoder.push(token) if shown else ""
        if self._stops and self.generated > options.min_tokens:
            text = self._stops.push(text)
        request.detokenize_time += time.perf_counter() - started
        if text or logprob:
            request.pieces.append(Piece(self.index, text, self.generated, logprob))

        if ends or self.stop_string is not None:
            self.truncated = False
            self.finish("stop")
        elif len(self.tokens) == self._limit:
            self.context_full = self._limit == request.context_length
            self.finish("length")
        elif self._constraint:
            self._constraint.accept(token)
            if not self.forced:
                self.forced.extend(self._constraint.forced())

    def _describe(self, token: int, logprobs: Row) -> Logprob:
        token_bytes, count = self.request.tokenizer.token_bytes, self.request.options.logprobs
        top = (
            tuple(Logprob(other, value, token_bytes(other)) for value, other in largest(logprobs, count))
            if count
            else ()
        )
        return Logprob(token, float(logprobs[token]), token_bytes(token), top)
