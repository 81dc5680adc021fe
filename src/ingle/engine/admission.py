"""Decides which choices hold a sequence: admits them in order, starts each from the best prefix, and takes turns
when memory is short."""

import time
from collections import deque
from dataclasses import dataclass, field

from ingle.backends.protocol import CacheFull, Runner
from ingle.engine.drafting import Lookup, ModelDrafter
from ingle.engine.prefix_cache import Entry, PrefixCache, common_tokens, key_of
from ingle.engine.request import Choice

MAX_RUNNING = 64
_WORTH_SHARING = 16  # tokens; fewer cost less to compute twice than the extra step that sharing them takes
_REWRITTEN_TAIL = 8  # templates write a turn's opening differently once it is history


@dataclass(eq=False)
class Run:
    """A choice's place in the engine."""

    choice: Choice
    entry: Entry | None = None
    leader: Run | None = None  # is computing the first `awaited` tokens, which this run will fork
    awaited: int = 0
    checkpoints: set[int] = field(default_factory=set)  # lengths ahead at which a chunk must end and be remembered
    lookup: Lookup | None = None
    drafter: ModelDrafter | None = None


class Admission:
    def __init__(self, runner: Runner, cache: PrefixCache) -> None:
        self._runner, self._cache = runner, cache
        self.waiting: deque[Run] = deque()
        self.running: list[Run] = []  # oldest first; those that follow a leader have no entry yet
        self._most = min(MAX_RUNNING, runner.max_outputs, runner.batch_size)
        self._capacity = self._most  # lowered when memory runs out, and raised again as runs finish

    def admit(self) -> None:
        """Raises `CacheFull` if the first in line does not fit even alone."""
        for run in [run for run in self.running if run.entry is None and not _still_follows(run)]:
            self.running.remove(run)
            if not self._place(run):
                break
        while self.waiting and len(self.running) < self._capacity:
            run = self.waiting.popleft()
            if not run.choice.ending and not self._place(run):
                break

    def retire(self, run: Run, sound: bool = True) -> None:
        """Hands a finished run's sequence to the cache. A session gets it only if its turn stands."""
        choice, entry = run.choice, self._vacate(run)
        self._capacity = min(self._capacity + 1, self._most) if self.running else self._most
        pin = choice.request.pin if choice.index == 0 else None
        if entry and sound and not (pin and choice.ending == "cancelled"):
            self._cache.keep(entry, pin)
        elif entry:
            self._cache.discard(entry)

    def preempt(self) -> bool:
        """Frees the youngest run's sequence, to be computed again later. False if no run holds one."""
        while self.running:
            run = self.running[-1]
            entry = self._vacate(run)
            self.waiting.appendleft(run)
            if entry:
                self._cache.discard(entry)
                self._capacity = max(len(self.running), 1)
                return True
        return False

    def _vacate(self, run: Run) -> Entry | None:
        self.running.remove(run)
        if run.drafter:
            run.drafter.close()
        entry, run.entry, run.leader = run.entry, None, None
        return entry

    def _place(self, run: Run) -> bool:
        """Makes it run, or puts it back at the head of the line and returns False."""
        try:
            self._find_sequence(run)
        except CacheFull:
            self.waiting.appendleft(run)
            if not self.running:
                raise
            self._capacity = len(self.running)
            return False
        self.running.append(run)
        return True

    def _find_sequence(self, run: Run) -> None:
        choice, request = run.choice, run.choice.request
        key = key_of(choice.tokens, request.adapters)
        limit = len(choice.tokens) - 1  # the last token is always computed, for its logits
        peers = {
            other.entry: other
            for other in self.running
            if other.entry and (self._cache.shared or other.choice.request is request)
        }
        match = self._cache.match(key, limit, request.pin, peers)

        run.leader, run.awaited = None, match.length
        for entry, other in peers.items():
            shared = min(common_tokens(key, entry.key), limit) if entry.length < entry.prompt_length else 0
            worthwhile = other.choice.request is request or shared >= match.length + _WORTH_SHARING
            if worthwhile and shared > max(run.awaited, entry.length):
                run.leader, run.awaited = other, shared
        if run.leader:
            self._plan_checkpoints(run.leader, {run.awaited})
            return

        entry = run.entry = self._cache.acquire(choice.tokens, key, request.adapters, match)
        if request.admitted_at is None:
            request.admitted_at, request.cached_tokens = time.perf_counter(), entry.length
        if entry.length:
            self._cache.checkpoint(entry)
        # Where this prompt left a cached one that could not go back there, the next may leave too.
        parting = match.longest_common if match.longest_common >= entry.length + _WORTH_SHARING else 0
        run.checkpoints.clear()
        self._plan_checkpoints(run, {parting, len(request.prompt) - _REWRITTEN_TAIL, len(request.prompt)})

    def _plan_checkpoints(self, run: Run, lengths: set[int]) -> None:
        if run.entry and not self._runner.rewinds_anywhere:
            run.checkpoints |= {length for length in lengths if length > run.entry.length}


def _still_follows(run: Run) -> bool:
    entry = run.leader.entry if run.leader else None
    return entry is not None and entry.length < run.awaited
