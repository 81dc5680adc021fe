"""What a request and a job have in common: an owner, a deadline, and threads or tasks that wait for the end.

Ctrl-C can strike a waiting thread between any two instructions, so nothing here takes a lock that the engine needs.
That rules out `threading.Event`, `Condition` and `Future`, whose locks are taken in Python code.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ingle.base.errors import Error, OutOfMemoryError, RequestTimeoutError
from ingle.base.log import log_failure

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# Each is called once and dropped. Whoever adds one looks again afterwards, in case it came too late.
type Listeners = deque[Callable[[], object]]

_POLL_SECONDS = 0.1  # on some systems Ctrl-C cannot interrupt a wait without a limit


class Work(ABC):
    def __init__(self, owner: str | None, timeout: float | None) -> None:
        self.owner = owner  # the caller's `cache_key`
        self.done = False
        self.abandoned = False  # its caller has gone, and the engine will end it when it next looks
        self.on_done: Listeners = deque()
        self.created_at = time.perf_counter()
        self.deadline = self.created_at + (timeout or math.inf)
        self._timeout = timeout

    @abstractmethod
    def cancel(self, error: Error | None = None) -> None:
        """Ends it from any thread, unless it has ended."""

    def end_if_late(self, now: float) -> None:
        if now >= self.deadline:
            self.cancel(RequestTimeoutError(f"the request ran past its timeout of {self._timeout:g} s"))

    def announce(self) -> None:
        if self.done:
            call_each(self.on_done)

    def wait(self, listeners: Listeners, ready: Callable[[], bool]) -> None:
        """Blocks until `ready()`, or until the listeners are next called."""
        woken = threading.Lock()
        woken.acquire()
        listeners.append(woken.release)
        while not ready() and not woken.acquire(timeout=_POLL_SECONDS):
            self.end_if_late(time.perf_counter())  # the engine may be in the middle of a long step

    async def wait_async(self, listeners: Listeners, ready: Callable[[], bool]) -> None:
        import asyncio  # slow to import, and only those who have imported it get here

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        listeners.append(on_loop(loop, woken.set))
        if ready():
            return
        alarm = self._timeout and loop.call_later(self.deadline - time.perf_counter(), self.end_if_late, self.deadline)
        try:
            await woken.wait()
        finally:
            if alarm:
                alarm.cancel()


def on_loop(loop: AbstractEventLoop, callback: Callable[[], object]) -> Callable[[], None]:
    """A listener that any thread may call, and that has the event loop run the callback."""

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback)

    return wake


def call_each(listeners: Listeners) -> None:
    while listeners:
        with suppress(IndexError):  # another thread took the last one
            listener = listeners.popleft()
            try:
                listener()
            except Exception as error:
                log_failure("a stream's callback failed", error)


def as_error(cause: BaseException) -> Error:
    """A typed error for one request, which will attach its partial reply to it.

    An unforeseen error's own message stays in `__cause__`, since it might quote another caller's prompt.
    """
    if isinstance(cause, Error):
        error = type(cause)(*cause.args)
    elif isinstance(cause, MemoryError):
        error = OutOfMemoryError("the process ran out of memory; lower cache_bytes or batch_size")
    else:
        error = Error(f"the engine failed: {type(cause).__name__}")
    error.__cause__ = cause.__cause__ if isinstance(cause, Error) else cause
    return error
