"""The thread pool that runs programs. Its threads spin while steps follow each other, and sleep otherwise."""

import ctypes
import threading

import numpy as np

from ingle.devices.cpu.jit.library import Kernel, Loaded
from ingle.devices.cpu.memory import Block, round_up
from ingle.devices.cpu.program import Program

WORKER_LOOP = Kernel("ingle.devices.cpu.kernels.dispatch", "worker_loop")

# Fields of the int64 block that the threads share. DONE has a cache line to itself, as nobody spins on it.
# STOP is 0 or the address of a flag that abandons the program.
NEXT, LIMIT, BASE, OPEN, RUNNING, STOP, DONE = 0, 1, 2, 3, 4, 5, 16


class ThreadPool:
    """The thread that calls `run` is one of the `threads`. Each has `scratch_bytes` of its own."""

    def __init__(self, loop: Loaded, threads: int, scratch_bytes: int) -> None:
        self._code, self._loop = loop, loop.function
        self._threads = threads
        stride = round_up(scratch_bytes + 1, 4096)
        self._block = Block(4096 + threads * stride)
        self._control = np.array([self._block.address], np.int64)
        self._fields = self._block.bytes[:4096].view(np.int64)
        self._arguments: int = self._control.ctypes.data
        self._scratch = [self._block.address + 4096 + thread * stride for thread in range(threads)]
        self._closed = False
        self._alarms = [threading.Lock() for _ in range(1, threads)]  # unlocked means "wake up"
        self._workers = [
            threading.Thread(target=self._work, args=pair, name="ingle-worker", daemon=True)
            for pair in zip(self._alarms, self._scratch[1:], strict=True)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, alarm: threading.Lock, scratch: int) -> None:
        while alarm.acquire() and not self._closed:
            self._loop(self._arguments, 0, self._threads, scratch)

    def _wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def run(self, program: Program, stop: ctypes.c_int64 | None = None) -> None:
        """Opens no further operation once `stop` is not zero."""
        self._fields[STOP] = 0 if stop is None else ctypes.addressof(stop)
        self._wake()
        self._loop(self._arguments, program.address, self._threads, self._scratch[0])

    def close(self) -> None:
        self._closed = True
        self._wake()
        for worker in self._workers:
            worker.join()
