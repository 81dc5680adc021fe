"""Work on the runner other than generating. It is done in pieces of about one step, so that streams go on meanwhile."""

import time
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ingle.backends.protocol import CacheFull, EmbedsInSteps, Feed, Interrupted, Runner
from ingle.base.errors import Error, OutOfMemoryError, StateError
from ingle.engine.pacing import Pacing
from ingle.engine.sampler import non_finite_error
from ingle.engine.scheduler import Scheduler
from ingle.engine.work import Work, as_error

type Rows = NDArray[np.float32]


class Job[T](Work):
    def __init__(self, owner: str | None = None, timeout: float | None = None) -> None:
        super().__init__(owner, timeout)
        self.served = 0.0  # tokens computed for it, weighted by how many jobs its owner has
        self.waits_for: Job[Any] | None = None  # took this one's memory
        self._outcomes: list[tuple[T] | Error] = []  # the first counts, which settles a race without a lock

    def result(self) -> T:
        """Of a job that is done."""
        if isinstance(outcome := self._outcomes[0], Error):
            raise outcome
        return outcome[0]

    def finish(self, result: T) -> None:
        self._end((result,))

    def cancel(self, error: Error | None = None) -> None:
        self._end(error or StateError("the job was cancelled"))

    def _end(self, outcome: tuple[T] | Error) -> None:
        if not self.done:
            self._outcomes.append(outcome)
            self.done = True
        self.announce()

    @abstractmethod
    def advance(self, queue: JobQueue, others: list[Self]) -> None:
        """Does one piece, along with work of these jobs of its kind if there is room. May raise `CacheFull`."""

    def release(self, runner: Runner) -> bool:
        """Frees any sequence that it holds between pieces, to be computed again. False if it held none."""
        return False


class Call[T](Job[T]):
    """A function that runs on the engine's thread, in one piece."""

    def __init__(self, function: Callable[[Scheduler], T]) -> None:
        super().__init__()
        self._function = function

    def advance(self, queue: JobQueue, others: list[Self]) -> None:
        self.finish(self._function(queue.scheduler))


class Logits(Job[Rows]):
    def __init__(self, tokens: list[int], adapters: Mapping[str, float], out: Rows, **work: Any) -> None:
        super().__init__(**work)
        self._tokens, self._adapters, self._out = tokens, adapters, out
        self._sequence: int | None = None
        self._computed = 0

    def advance(self, queue: JobQueue, others: list[Self]) -> None:
        runner, making_room = queue.scheduler.runner, queue.scheduler.cache.making_room
        room, feeds = min(queue.piece_tokens, runner.max_outputs), dict[Logits, Feed]()
        for job in (self, *others):
            if not (chunk := job._tokens[job._computed : job._computed + room]):
                break
            if job._sequence is None:
                try:
                    job._sequence = making_room(lambda job=job: runner.create(job._adapters))  # type: ignore[misc]
                except CacheFull:
                    if job is self:
                        raise
                    break
            feeds[job] = Feed(job._sequence, chunk, len(chunk))
            room -= len(chunk)
        with queue.piece({job: feed.outputs for job, feed in feeds.items()}, repeatable=False):
            rows = making_room(lambda: runner.step(list(feeds.values())))
        for taker, feed in feeds.items():
            taker._take(rows[: feed.outputs])
            rows = rows[feed.outputs :]

    def release(self, runner: Runner) -> bool:
        if (sequence := self._sequence) is not None:
            self._sequence, self._computed = None, 0
            runner.free(sequence)
        return sequence is not None

    def _take(self, rows: Rows) -> None:
        self._out[self._computed : self._computed + len(rows)] = rows
        self._computed += len(rows)
        if not np.isfinite(rows.max()):
            self.cancel(non_finite_error())
        elif self._computed == len(self._tokens):
            self.finish(self._out)


class Embedding(Job[Rows]):
    """Gives rows of unit length."""

    def __init__(self, texts: list[list[int]], **work: Any) -> None:
        super().__init__(**work)
        self._texts, self._rows = texts, list[Rows]()
        self._steps: Generator[int, None, Rows] | None = None  # of a text that is longer than a piece

    def advance(self, queue: JobQueue, others: list[Self]) -> None:
        runner, making_room = queue.scheduler.runner, queue.scheduler.cache.making_room
        room, text = min(queue.piece_tokens, runner.context_length), self._texts[len(self._rows)]
        if isinstance(runner, EmbedsInSteps) and (self._steps or len(text) > room):
            steps = self._steps or runner.embed_in_steps(text, room)
            self._steps = steps
            with queue.piece({self: min(room, len(text))}, repeatable=False):
                row = _next_step(steps, queue)
            if row is not None:
                self._steps = None
                self._take(row)
            return
        batch = list(self._batch([job for job in others if not job._steps], room))
        counts = Counter[Work]()
        for job, text in batch:
            counts[job] += len(text)
        with queue.piece(counts, repeatable=True):
            rows = np.array(making_room(lambda: runner.embed([text for _, text in batch])))
        for (job, _), row in zip(batch, rows, strict=True):
            job._take(row)

    def release(self, runner: Runner) -> bool:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()
        return steps is not None

    def _batch(self, others: list[Self], room: int) -> Iterator[tuple[Embedding, list[int]]]:
        """The jobs' next texts by turns, for as long as they fit. The first is taken whatever its length."""
        turns, is_first = deque((job, len(job._rows)) for job in (self, *others)), True
        while turns:
            job, index = turns.popleft()
            if index < len(job._texts) and (is_first or len(job._texts[index]) <= room):
                yield job, job._texts[index]
                room, is_first = room - len(job._texts[index]), False
                turns.append((job, index + 1))

    def _take(self, row: Rows) -> None:
        self._rows.append(row)
        if not np.isfinite(row).all():
            self.cancel(non_finite_error())
        elif len(self._rows) == len(self._texts):
            rows = np.stack(self._rows)
            rows /= np.maximum(np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True), 1e-12)  # cannot overflow
            self.finish(rows)


def _next_step(steps: Generator[int, None, Rows], queue: JobQueue) -> Rows | None:
    """The embedding, once its last step is done."""
    try:
        while not next(steps):
            if not queue.scheduler.cache.evict():
                raise CacheFull
    except StopIteration as end:
        row: Rows = end.value
        return row
    return None


class JobQueue:
    """Serves the job that has had the least so far, so that owners share the engine, and then each owner's jobs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.jobs: list[Job[Any]] = []
        self._pacing = Pacing(scheduler.runner.batch_size, scheduler.runner.chunk_unit)  # their contexts are shorter

    @property
    def piece_tokens(self) -> int:
        return self._pacing.step_tokens

    def add(self, job: Job[Any]) -> None:
        job.served = min((other.served for other in self.jobs), default=0.0)
        self.jobs.insert(0, job)  # so that it wins a tie

    def advance(self) -> None:
        now = time.perf_counter()
        for job in self.jobs:
            job.end_if_late(now)
        self.drop_finished()
        ready = [job for job in self.jobs if job.waits_for is None or job.waits_for.done]
        if ready:
            first, *others = sorted(ready, key=lambda job: job.served)
            self._advance(first, [job for job in others if type(job) is type(first)])
            self.drop_finished()

    def drop_finished(self) -> None:
        for job in [job for job in self.jobs if job.done]:
            self.jobs.remove(job)
            job.release(self.scheduler.runner)

    @contextmanager
    def piece(self, tokens: Mapping[Any, int], repeatable: bool) -> Iterator[None]:
        """Times a call on the runner, and charges it to the jobs whose tokens it computes."""
        started = time.perf_counter()
        try:
            with self.scheduler.interrupter.watching(tokens, repeatable):
                yield
        except CacheFull, Interrupted:
            raise
        except Exception as error:
            for job in tokens:
                job.cancel(as_error(error))
            raise
        self._pacing.record(len(tokens), sum(tokens.values()), time.perf_counter() - started, prefill=True)
        owners = Counter(job.owner for job in self.jobs)
        for job, count in tokens.items():
            job.served += count * owners[job.owner]

    def _advance(self, job: Job[Any], others: list[Job[Any]]) -> None:
        """Makes room even at the cost of other work, which can be computed again."""
        while not job.done:
            try:
                job.advance(self, others)
                return
            except Interrupted:
                return
            except CacheFull:
                if not (others or self._evict_jobs(job) or self.scheduler.admission.preempt()):
                    job.cancel(OutOfMemoryError("the KV cache cannot hold this input even alone; raise cache_bytes"))
                others = []
            except Exception as error:
                job.cancel(as_error(error))

    def _evict_jobs(self, kept: Job[Any]) -> bool:
        evicted = [job for job in self.jobs if job is not kept and job.release(self.scheduler.runner)]
        for job in evicted:
            job.waits_for = kept
        return bool(evicted)
