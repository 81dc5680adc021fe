"""A lock that a forked child can still take."""

import os
import threading


class ProcessLock:
    """`with lock():` takes a reentrant lock, new in each process since a holder does not survive a fork."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __call__(self) -> threading.RLock:
        if self._pid != os.getpid():
            self._lock, self._pid = threading.RLock(), os.getpid()
        return self._lock
