"""Work on the runner other than generating. Each task yields between steps, so that streams go on meanwhile."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ingle.backends.protocol import CacheFull, Feed
from ingle.engine.prefix_cache import Entry, Pin, common_tokens, key_of
from ingle.engine.sampler import refuse_non_finite
from ingle.engine.scheduler import Scheduler
from ingle.errors import InvalidRequestError, ModelFileError, OutOfMemoryError
from ingle.log import logger

type Task[T] = Generator[None, None, T]


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str
    adapters: Mapping[str, float]
    tokens: list[int]
    state: bytes


def logits(
    scheduler: Scheduler, tokens: list[int], adapters: Mapping[str, float], out: NDArray[np.float32]
) -> Task[NDArray[np.float32]]:
    runner = scheduler.runner
    sequence = _insisting(scheduler, lambda: runner.create(adapters))
    try:
        done = 0
        while done < len(tokens):
            chunk = tokens[done : done + min(scheduler.pacing.step_tokens, runner.max_outputs)]
            rows = _insisting(scheduler, partial(runner.step, [Feed(sequence, chunk, len(chunk))]))
            out[done : done + len(chunk)] = _finite(rows)
            done += len(chunk)
            yield
    finally:
        runner.free(sequence)
    return out


def embed(scheduler: Scheduler, texts: list[list[int]]) -> Task[NDArray[np.float32]]:
    runner = scheduler.runner
    waiting, rows = deque(texts), []
    while waiting:
        batch = [waiting.popleft()]
        size = scheduler.pacing.step_tokens if scheduler.busy else runner.batch_size
        room = min(size, runner.context_length) - len(batch[0])
        while waiting and (room := room - len(waiting[0])) >= 0:
            batch.append(waiting.popleft())
        rows.append(np.array(_finite(_insisting(scheduler, partial(runner.embed, batch)))))
        yield
    return np.concatenate(rows)


def snapshot(scheduler: Scheduler, pin: Pin, likely_next: list[int]) -> Task[Snapshot | None]:
    """A snapshot has no checkpoints. So where layers cannot rewind, it ends before `likely_next` parts from it."""
    yield  # the scheduler first hands the pin a turn that has just been stopped
    entry, runner = pin.entry, scheduler.runner
    if entry is None:
        return None
    length = runner.reachable(entry.sequence, common_tokens(entry.key, key_of(likely_next, entry.adapters)))
    if 0 < length < entry.length and not runner.rewinds_anywhere:
        with suppress(CacheFull):
            prefix = scheduler.cache.making_room(lambda: runner.fork(entry.sequence, length), spare=entry)
            try:
                return Snapshot(runner.fingerprint, entry.adapters, entry.tokens[:length], runner.snapshot(prefix))
            finally:
                runner.free(prefix)
    return Snapshot(runner.fingerprint, entry.adapters, entry.tokens, runner.snapshot(entry.sequence))


def restore(scheduler: Scheduler, pin: Pin, saved: Snapshot) -> Task[None]:
    """Gives the pin the saved state if this runner can use it. If not, the next turn computes it."""
    yield
    runner, length = scheduler.runner, len(saved.tokens)
    if saved.fingerprint != runner.fingerprint or length > runner.context_length:
        logger.info("the saved KV state is from another model or version, and will be computed again")
        return
    try:
        sequence = scheduler.cache.making_room(lambda: runner.restore(saved.state, length, saved.adapters))
    except (CacheFull, ModelFileError, InvalidRequestError) as reason:
        logger.info("the saved KV state will be computed again: %s", str(reason) or "there is no room for it")
        return
    key = key_of(saved.tokens, saved.adapters)
    scheduler.cache.keep(Entry(sequence, saved.adapters, saved.tokens, length, length, key), pin)


def _insisting[T](scheduler: Scheduler, call: Callable[[], T]) -> T:
    """Makes room even at the cost of running requests, which can be computed again; a task cannot wait."""
    while True:
        try:
            return scheduler.cache.making_room(call)
        except CacheFull:
            if not scheduler.admission.preempt():
                raise OutOfMemoryError("the KV cache cannot hold this input even alone; raise cache_bytes") from None


def _finite(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(rows.max()):
        refuse_non_finite()
    return rows
