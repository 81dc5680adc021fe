"""A lock that survives a fork and an interrupt."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Concatenate


class ProcessLock:
    """`lock()` gives a reentrant lock, new in each process since a holder does not survive a fork."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __call__(self) -> threading.RLock:
        if self._pid != os.getpid():
            self._lock, self._pid = threading.RLock(), os.getpid()
        return self._lock


def holding[Owner, **P, T](
    lock_name: str,
) -> Callable[[Callable[Concatenate[Owner, P], T]], Callable[Concatenate[Owner, P], T]]:
    """Makes a method hold the `ProcessLock` of this name, in a way that Ctrl-C cannot leave it held.

    In Python 3.14 an interrupt can come between a `with` statement's `__enter__` and its block, which skips `__exit__`.
    """

    def decorate(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
        @wraps(method)
        def locked(self: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> T:
            lock, held = getattr(self, lock_name)(), list[bool]()
            try:
                held.extend(map(lock.acquire, [True]))  # takes it and notes so, with no Python in between
                return method(self, *arguments, **keywords)
            finally:
                if held:
                    lock.release()

        return locked

    return decorate
