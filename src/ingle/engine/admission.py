"""Decides which choices hold a sequence: admits them fairly, starts each from the best prefix, and takes turns
when memory is short.

Places are shared among owners, then among each owner's requests, however many choices a request has.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ingle.backends.protocol import CacheFull, Runner
from ingle.engine.drafting import Drafter
from ingle.engine.prefix_cache import Entry, Key, PrefixCache
from ingle.engine.request import Choice, Request

MAX_RUNNING = 64
FAIR_SHARE = 12  # choices of one request in a step beside others: they cost about as much as a step with one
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
    drafters: list[Drafter] = field(default_factory=list)
    last_step: int = 0  # in which it decoded


class _Shares:
    """How many places each owner and each request holds."""

    def __init__(self, running: list[Run]) -> None:
        self.requests = Counter(run.choice.request for run in running)
        self.owners = Counter(run.choice.request.owner for run in running)

    def of(self, request: Request) -> tuple[int, int]:
        return self.owners[request.owner], self.requests[request]

    def is_owed(self, waiting: Request, holder: Request) -> bool:
        """Whether moving a place from the holder would leave the two more even, and is worth the disturbance."""
        ours, theirs = (self.of(request)[waiting.owner == holder.owner] for request in (waiting, holder))
        return ours + 1 < theirs and ours < FAIR_SHARE


class _Waiting:
    """Runs in line, by owner and then by request, oldest first."""

    def __init__(self) -> None:
        self._lines: dict[str | None, dict[Request, deque[Run]]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def requests(self) -> Iterator[Request]:
        return (request for line in self._lines.values() for request in line)

    def add(self, run: Run, first: bool = False) -> None:
        request = run.choice.request
        line = self._lines.setdefault(request.owner, {})
        if first and request not in line:
            line = self._lines[request.owner] = {request: deque(), **line}
        runs = line.setdefault(request, deque())
        (runs.appendleft if first else runs.append)(run)

    def next_up(self, shares: _Shares) -> Request | None:
        """The oldest request among those that hold the fewest places."""
        heads = []
        for line in self._lines.values():
            for request in line:
                heads.append(request)
                if not shares.requests[request]:
                    break
        return min(heads, key=lambda request: (not request.done, *shares.of(request), request.created_at), default=None)

    def pop(self, request: Request) -> Run:
        line = self._lines[request.owner]
        run = line[request].popleft()
        if not line[request]:
            del line[request]
        if not line:
            del self._lines[request.owner]
        return run


class Admission:
    def __init__(self, runner: Runner, cache: PrefixCache) -> None:
        self._runner, self._cache = runner, cache
        self.waiting = _Waiting()
        self.running: list[Run] = []  # oldest first; those that follow a leader have no entry yet
        self._most = min(MAX_RUNNING, runner.max_outputs, runner.batch_size)
        self._capacity = self._most  # lowered when memory runs out, and raised again as runs finish

    def admit(self) -> None:
        """Raises `CacheFull` if the first in line does not fit even alone."""
        for run in [run for run in self.running if run.entry is None and not _still_follows(run)]:
            self.running.remove(run)
            if not self._place(run):
                break
        while self.waiting and (request := self.waiting.next_up(shares := _Shares(self.running))):
            if not request.done and len(self.running) >= self._capacity:
                holder = self._greediest(shares)
                if not shares.is_owed(request, holder.choice.request):
                    break
                if entry := self._send_back(holder):
                    self._cache.keep(entry)  # where the run will find it again, unless memory is short
            run = self.waiting.pop(request)
            if not run.choice.ending and not self._place(run):
                break

    def first_in_line(self) -> list[Run]:
        """Takes it out of the line."""
        request = self.waiting.next_up(_Shares(self.running))
        return [self.waiting.pop(request)] if request else []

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
        """Frees a sequence of whoever holds the most, to be computed again later. False if no run holds one."""
        while self.running:
            if entry := self._send_back(self._greediest(_Shares(self.running))):
                self._cache.discard(entry)
                self._capacity = max(len(self.running), 1)
                return True
        return False

    def _greediest(self, shares: _Shares) -> Run:
        """The youngest run of the largest request of the owner with the most places."""
        return max(reversed(self.running), key=lambda run: shares.of(run.choice.request))

    def _send_back(self, run: Run) -> Entry | None:
        self.waiting.add(run, first=True)
        return self._vacate(run)

    def _vacate(self, run: Run) -> Entry | None:
        self.running.remove(run)
        for drafter in run.drafters:
            drafter.close()
        entry, run.entry, run.leader = run.entry, None, None
        return entry

    def _place(self, run: Run) -> bool:
        """Makes it run, or puts it back at the head of the line and returns False."""
        try:
            self._find_sequence(run)
        except CacheFull:
            self.waiting.add(run, first=True)
            if not self.running:
                raise
            self._capacity = len(self.running)
            return False
        self.running.append(run)
        return True

    def _find_sequence(self, run: Run) -> None:
        choice, request = run.choice, run.choice.request
        key = Key.of(choice.tokens, request.adapters, request.owner, request.preamble_length)
        limit = len(choice.tokens) - 1  # the last token is always computed, for its logits
        peers = {
            other.entry: other
            for other in self.running
            if other.entry and (self._cache.shared or other.choice.request is request)
        }
        match = self._cache.match(key, limit, request.pin, peers)

        run.leader, run.awaited = None, match.length
        for entry, other in peers.items():
            shared = min(key.common_tokens(entry.key), limit) if entry.length < entry.prompt_length else 0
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
        preamble = request.preamble_length if self._cache.shared and request.preamble_length >= _WORTH_SHARING else 0
        self._plan_checkpoints(run, {preamble, parting, len(request.prompt) - _REWRITTEN_TAIL, len(request.prompt)})

    def _plan_checkpoints(self, run: Run, lengths: set[int]) -> None:
        if run.entry and not self._runner.rewinds_anywhere:
            run.checkpoints |= {length for length in lengths if length > run.entry.length}


def _still_follows(run: Run) -> bool:
    entry = run.leader.entry if run.leader else None
    return entry is not None and entry.length < run.awaited
