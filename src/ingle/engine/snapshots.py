"""Taking a session's KV state out of the engine, and putting it back. Both run on the engine's thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ingle.backends.protocol import CacheFull
from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.base.log import logger
from ingle.engine.prefix_cache import Entry, Key, Pin
from ingle.engine.scheduler import Scheduler


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str
    adapters: Mapping[str, float]
    tokens: list[int] = field(repr=False)
    state: bytes = field(repr=False)


def take_snapshot(scheduler: Scheduler, pin: Pin, likely_next: list[int]) -> Snapshot | None:
    """The state for as far as the next prompt will share it. What lies beyond may be a turn that was taken back."""
    cache, runner = scheduler.cache, scheduler.runner
    if (entry := cache.pinned(pin)) is None:
        return None
    length = runner.reachable(entry.sequence, entry.key.common_tokens(entry.key.with_tokens(likely_next)))
    if not length:
        return None
    prefix = entry.sequence
    if length < entry.length:
        try:
            prefix = cache.making_room(lambda: runner.fork(entry.sequence, length), spare=entry)
        except CacheFull:
            return None
    try:
        return Snapshot(runner.fingerprint, entry.adapters, entry.tokens[:length], runner.snapshot(prefix))
    finally:
        if prefix != entry.sequence:
            runner.free(prefix)


def restore_snapshot(scheduler: Scheduler, pin: Pin, saved: Snapshot, owner: str | None) -> None:
    """Gives the pin the saved state if this runner can use it. If not, the next turn computes it."""
    runner, length = scheduler.runner, len(saved.tokens)
    if saved.fingerprint != runner.fingerprint or length > runner.context_length:
        logger.info("the saved KV state is from another model or version, and will be computed again")
        return
    try:
        sequence = scheduler.cache.making_room(lambda: runner.restore(saved.state, length, saved.adapters))
    except (CacheFull, ModelFileError, InvalidRequestError) as reason:
        logger.info("the saved KV state will be computed again: %s", str(reason) or "there is no room for it")
        return
    key = Key.of(saved.tokens, saved.adapters, owner)
    scheduler.cache.keep(Entry(sequence, saved.adapters, saved.tokens, length, length, key), pin)
