"""One step for all running choices. Prefill, decoding and checking a draft differ only in how many tokens they feed."""

import math
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingle.backends.protocol import CacheFull, Feed, Interrupted, Runner
from ingle.base.errors import OutOfMemoryError
from ingle.engine.admission import FAIR_SHARE, Admission, Run
from ingle.engine.drafting import MAX_DRAFT, DraftModel, drafters_for
from ingle.engine.interruption import Interrupter
from ingle.engine.pacing import MAX_DRAFT_STEP, DraftBudget, Pacing
from ingle.engine.prefix_cache import Entry, PrefixCache
from ingle.engine.request import Request
from ingle.engine.work import Work, as_error

_ANNOUNCE_SECONDS = 0.05  # a reader is woken at most this often: each wake takes the GIL, and a core from the kernels


class Share(NamedTuple):
    """A run's part in one step."""

    run: Run
    entry: Entry
    tokens: list[int]  # known tokens to compute
    draft: list[int]
    samples: bool  # whether `tokens` reach the end of what is known


class Scheduler:
    def __init__(self, runner: Runner, *, prefix_cache: bool, speculate: bool, draft: DraftModel | None = None) -> None:
        self.runner = runner
        self.cache = PrefixCache(runner, prefix_cache)
        self.pacing = Pacing(runner.batch_size, runner.chunk_unit)
        self.admission = Admission(runner, self.cache)
        self.interrupter = Interrupter(runner)
        self._new_drafters = partial(drafters_for, model=draft, target=self.pacing) if speculate else None
        self._unannounced: set[Request] = set()
        self._next_deadline = math.inf
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.admission.running or self.admission.waiting)

    def _requests(self) -> list[Request]:
        return [*{run.choice.request for run in self.admission.running}, *self.admission.waiting.requests()]

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self.admission.waiting.add(Run(choice))
        self._next_deadline = min(self._next_deadline, request.deadline)

    def step(self, sole_user: bool = True) -> None:
        """`sole_user` says that nothing else holds sequences, so that a lone request which does not fit never will."""
        self._end_late_requests()
        self.retire_finished()
        try:
            self.admission.admit()
            if shares := self._plan():
                self._run(shares)
        except CacheFull:
            self._relieve(sole_user)
        self.retire_finished()

    def retire_finished(self) -> None:
        for run in [run for run in self.admission.running if run.choice.ending]:
            self.admission.retire(run)

    def fail(self, runs: list[Run], cause: Exception) -> None:
        """Ends the requests of these runs, whose sequences can no longer be trusted."""
        for run in runs:
            if run in self.admission.running:
                self.admission.retire(run, sound=False)
            run.choice.request.cancel(as_error(cause))

    def announce(self, next_step_seconds: float = math.inf) -> None:
        """Wakes the readers whose new text should not wait through the next step."""
        now = time.perf_counter()
        for request in list(self._unannounced):
            if request.done or now + next_step_seconds - request.announced_at >= _ANNOUNCE_SECONDS:
                self._unannounced.remove(request)
                request.announced_at = now
                request.announce()

    def _end_late_requests(self) -> None:
        if self._next_deadline < math.inf and (now := time.perf_counter()) >= self._next_deadline:
            requests = self._requests()
            for request in requests:
                request.end_if_late(now)
            self._next_deadline = min((request.deadline for request in requests if not request.done), default=math.inf)

    def _relieve(self, sole_user: bool) -> None:
        admission = self.admission
        holders = [run for run in admission.running if run.entry]
        if sole_user and len(holders) <= 1:
            error = OutOfMemoryError("the KV cache cannot hold this request even alone; raise cache_bytes")
            self.fail(holders or admission.first_in_line(), error)
        else:
            admission.preempt()

    def _plan(self) -> list[Share]:
        """Decodes first; then prompts, shortest first, but on alternate steps the oldest so that none starves."""
        self._steps += 1
        decoding, prompts = [], []
        for run in self.admission.running:
            if entry := run.entry:
                pending = len(entry.tokens) - entry.length
                if pending == 1:
                    decoding.append(Share(run, entry, entry.tokens[-1:], [], True))
                else:
                    prompts.append((pending, run, entry))
        shares = self._fair_part(decoding) if len(decoding) > FAIR_SHARE else decoding
        taken = len(shares)
        if prompts:
            oldest = prompts[0]
            prompts.sort(key=lambda prompt: prompt[0])
            assured = 1
            if self._steps % 2 and oldest is not prompts[0]:  # it leaves room for a prompt that one step finishes
                prompts.remove(oldest)
                assured += prompts[0][0] <= self.pacing.step_tokens
                prompts.insert(assured - 1, oldest)
            for index, (pending, run, entry) in enumerate(prompts):
                until = min(run.checkpoints, default=len(entry.tokens))
                count = self.pacing.chunk(until - entry.length, taken)
                if not count or (index >= assured and taken >= self.pacing.step_tokens):
                    break
                shares.append(
                    Share(run, entry, entry.tokens[entry.length : entry.length + count], [], count == pending)
                )
                taken += count
        if taken < MAX_DRAFT_STEP:
            self._add_drafts(shares, taken)
        return shares

    def _fair_part(self, decoding: list[Share]) -> list[Share]:
        """Beside other requests, one with many choices decodes only some of them in a step, by turns."""
        if len({run.choice.request for run in self.admission.running}) == 1:
            return decoding
        taken, chosen = Counter[Request](), []
        for share in sorted(decoding, key=lambda share: share.run.last_step):
            taken[share.run.choice.request] += 1
            if taken[share.run.choice.request] <= FAIR_SHARE:
                share.run.last_step = self._steps
                chosen.append(share)
        return chosen

    def _add_drafts(self, shares: list[Share], taken: int) -> None:
        room = min(self.runner.batch_size - taken, self.runner.max_outputs - len(shares))
        for run, _, _, draft, samples in shares:
            if samples and run.choice.forced and not run.checkpoints:  # they wait for logprobs: a draft that is certain
                draft += list(run.choice.forced)[: min(room, run.choice.room - 1, MAX_DRAFT)]
                room, taken = room - len(draft), taken + len(draft)
        if not self._new_drafters:
            return
        budget = DraftBudget(self.pacing, len(shares), taken, room)
        for run, _, _, draft, samples in shares:
            choice = run.choice
            if not samples or choice.forced or not choice.generated or run.checkpoints:
                continue
            run.drafters = run.drafters or self._new_drafters(choice.tokens, choice.request.owner)
            proposals = (drafter.propose(min(choice.room - 1, MAX_DRAFT), budget) for drafter in run.drafters)
            draft += next(filter(None, proposals), [])

    def _run(self, shares: list[Share]) -> None:
        feeds = [
            Feed(entry.sequence, tokens + draft, samples + len(draft), len(draft))
            for _, entry, tokens, draft, samples in shares
        ]
        size = sum(len(feed.tokens) for feed in feeds)
        prefill = any(not share.samples or not share.run.choice.generated for share in shares)
        if self._unannounced:
            self.announce(math.inf if prefill else self.pacing.last_seconds)
        started = time.perf_counter()
        try:
            logits = self._compute(shares, feeds, prefill)
        except Interrupted:
            self._take_back(shares)
            return
        except CacheFull:
            if not any(share.draft for share in shares):
                raise
            self._run([share._replace(draft=[]) for share in shares])
            return
        except Exception as error:
            self.fail([share.run for share in shares], error)
            return
        now = time.perf_counter()
        outcomes = self._sample_all(shares, logits, now)
        sampled = time.perf_counter()
        self._update_sequences(shares, outcomes)  # only now, since any call on the runner may overwrite the logits
        self.pacing.record(len(feeds), size, now - started + time.perf_counter() - sampled, prefill)

    def _compute(self, shares: list[Share], feeds: list[Feed], prefill: bool) -> NDArray[np.float32]:
        if not prefill:  # too short to be worth abandoning
            return self.cache.making_room(lambda: self.runner.step(feeds))
        tokens = Counter[Work]()
        for share in shares:
            tokens[share.run.choice.request] += len(share.tokens)
        with self.interrupter.watching(tokens, repeatable=self.runner.rewinds_anywhere):
            return self.cache.making_room(lambda: self.runner.step(feeds))

    def _take_back(self, shares: list[Share]) -> None:
        """Undoes an abandoned step. Layers that cannot rewind return to their last checkpoint."""
        for share in shares:
            entry = share.entry
            entry.length = self.runner.reachable(entry.sequence, entry.length)
            self.runner.trim(entry.sequence, entry.length)

    def _sample_all(self, shares: list[Share], logits: NDArray[np.float32], now: float) -> list[int | Exception]:
        outcomes: list[int | Exception] = []
        for share in shares:
            try:
                outcomes.append(self._sample(share, logits, now))
            except Exception as error:
                outcomes.append(error)
            logits = logits[share.samples + len(share.draft) :]
        return outcomes

    def _update_sequences(self, shares: list[Share], outcomes: list[int | Exception]) -> None:
        for (run, entry, _, draft, _), accepted in zip(shares, outcomes, strict=True):
            if isinstance(accepted, Exception):
                self.fail([run], accepted)
            elif accepted < len(draft):
                self.runner.trim(entry.sequence, entry.length)
            elif entry.length in run.checkpoints:
                run.checkpoints.remove(entry.length)
                self.cache.checkpoint(entry)

    def _sample(self, share: Share, rows: NDArray[np.float32], now: float) -> int:
        """Samples from the rows for as long as the draft agrees with what is sampled. Returns how long that was."""
        run, entry, tokens, draft, samples = share
        entry.length += len(tokens)
        if not samples:
            return 0
        choice, request, start = run.choice, run.choice.request, entry.length
        with request.lock():
            if choice.ending:
                return 0
            fresh: list[int] = []
            while not choice.ending and fresh == draft[: len(fresh)]:
                choice.advance(rows[len(fresh)])
                fresh = choice.tokens[start:]
            accepted = 0
            while accepted < min(len(draft), len(fresh)) and draft[accepted] == fresh[accepted]:
                accepted += 1
            entry.length += accepted
            choice.record_time(len(fresh), now)
            request.draft_proposed += len(draft)
            request.draft_accepted += accepted
        self._unannounced.add(request)
        return accepted
