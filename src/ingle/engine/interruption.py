"""Abandoning a step in mid-course, when most of it is for callers who have left."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ingle.backends.protocol import Interruptible, Runner
from ingle.engine.work import Work


class Interrupter:
    """Takes no lock, so any thread or finalizer may call `check`. Each step has a flag of its own."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner if isinstance(runner, Interruptible) else None
        self._step: tuple[Mapping[Work, int], bool, ctypes.c_int64] | None = None

    @contextmanager
    def watching(self, tokens: Mapping[Work, int], repeatable: bool) -> Iterator[None]:
        """Lets the runner's calls in the block raise `Interrupted`.

        `tokens` says whose work they are. Unless they are `repeatable`, all of those callers must have left.
        """
        if not self._runner:
            yield
            return
        self._step = tokens, repeatable, (stop := ctypes.c_int64())
        self.check()
        try:
            with self._runner.until(stop):
                yield
        finally:
            self._step = None

    def check(self) -> None:
        if step := self._step:
            tokens, repeatable, stop = step
            wanted = sum(count for work, count in tokens.items() if not (work.done or work.abandoned))
            if not wanted or (repeatable and 2 * wanted < sum(tokens.values())):
                stop.value = 1
