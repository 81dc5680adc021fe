"""Runs requests' CPU work off the event loop, so that heavy work never stands in front of light work."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from weakref import WeakValueDictionary

LIGHT_SECONDS = 0.01  # a request that costs less than this in all is light
SECONDS_PER_BYTE = 1e-6  # of a body, roughly, to parse and tokenize it


class Workers:
    """Light work starts at once. A caller's heavier work has one thread for each tenfold step in cost.

    So work waits only for its own caller's work of its own size, and few threads contend for the GIL.
    """

    def __init__(self, max_requests: int) -> None:
        self._light = ThreadPoolExecutor(max_requests, "ingle-light")
        self._heavy = WeakValueDictionary[tuple[str, int], Executor]()  # a thread ends when its executor is dropped

    def executor(self, caller: str, seconds: float) -> Executor:
        if seconds < LIGHT_SECONDS:
            return self._light
        lane = caller, int(math.log10(seconds / LIGHT_SECONDS))
        return self._heavy.setdefault(lane, ThreadPoolExecutor(1, "ingle-heavy"))


class Work:
    """One request's CPU work, in pieces. Cancelling a wait drops a piece that has not begun, and all that follow."""

    def __init__(self, workers: Workers, caller: str, body_bytes: int) -> None:
        self._workers, self._caller = workers, caller
        self._expected = body_bytes * SECONDS_PER_BYTE
        self._spent = 0.0

    def expect_heavy(self) -> None:
        self._expected = max(self._expected, LIGHT_SECONDS)

    async def run[T, *Args](self, piece: Callable[[*Args], T], *args: *Args) -> T:
        self._executor = self._workers.executor(self._caller, max(self._expected, self._spent))
        return await asyncio.wrap_future(self._executor.submit(self._measure, lambda: piece(*args)))

    async def collect[T](self, items: Iterator[T]) -> list[T]:
        """Takes items for a short time in each piece."""
        collected: list[T] = []

        def take_some() -> bool:
            end = time.monotonic() + LIGHT_SECONDS
            for item in items:
                collected.append(item)
                if time.monotonic() >= end:
                    return True
            return False

        while await self.run(take_some):
            pass
        return collected

    def _measure[T](self, piece: Callable[[], T]) -> T:
        """Holds the executor through `self`, so that a piece whose request has left still takes up its thread."""
        started = time.thread_time()
        try:
            return piece()
        finally:
            self._spent += time.thread_time() - started
