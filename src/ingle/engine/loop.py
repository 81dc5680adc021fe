"""The one thread that talks to a runner, and how other threads hand it work."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ingle.backends.protocol import Runner
from ingle.engine.drafting import DraftModel
from ingle.engine.prefix_cache import Pin
from ingle.engine.request import Request
from ingle.engine.scheduler import Scheduler, as_error
from ingle.engine.tasks import Task
from ingle.errors import StateError
from ingle.log import logger

_PREPARERS = 4  # so that a slow grammar holds up no other request; more would only contend for the GIL


class Engine:
    """Owns the runners and closes them. Every method may be called from any thread."""

    def __init__(self, runner: Runner, *, prefix_cache: bool, speculate: bool, draft: DraftModel | None = None) -> None:
        self.context_length = runner.context_length
        self._scheduler = Scheduler(runner, prefix_cache=prefix_cache, speculate=speculate, draft=draft)
        self._runners = [runner, draft.runner] if draft else [runner]
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()  # safe even from a finalizer
        self._tasks: deque[tuple[Task[Any], Future[Any]]] = deque()  # only the first is under way
        self._requests: set[Request] = set()
        self._preparers = ThreadPoolExecutor(_PREPARERS, "ingle-preparer")  # starts threads only when it is used
        self._door = threading.Lock()  # nothing that someone will wait for enters the inbox once it is closed
        self._closed = self._stopping = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="ingle-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a daemon thread must not be inside a kernel when the interpreter frees its arrays

    @property
    def active_requests(self) -> int:
        return sum(not request.done for request in self._requests.copy())

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one where the thread runs."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.inherited:
            raise StateError(
                "this model was activated before the process forked, and its threads did not come along; "
                "call deactivate() and activate() in the child, or load the model there"
            )

    def submit(self, request: Request, prepare: Callable[[], None] | None = None) -> None:
        """`prepare` is for a request that has not begun. It runs on another thread, and its error ends the request."""

        def enter() -> None:
            self._requests.add(request)
            request.on_done.appendleft(partial(self._requests.discard, request))
            if prepare:
                self._preparers.submit(self._prepare, request, prepare)
            else:
                self._inbox.put(partial(self._scheduler.add, request))

        self._through_door(enter)

    def run[T](self, start: Callable[[Scheduler], Task[T]]) -> T:
        """Runs a task to its end. An interrupt while waiting abandons it."""
        future: Future[T] = Future()
        self._through_door(lambda: self._inbox.put(lambda: self._tasks.append((start(self._scheduler), future))))
        try:
            return future.result()
        finally:
            future.cancel()

    def cancel_soon(self, request: Request) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put(partial(request.end, "cancelled"))

    def release(self, pin: Pin) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put(lambda: self._scheduler.cache.unpin(pin))

    def close_soon(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def close(self) -> None:
        """Cancels every request, and returns once the runners are closed."""
        if self.inherited:
            return
        if threading.current_thread() is self._thread:
            raise StateError("a model cannot be deactivated from one of its own streams' callbacks")
        self._refuse_more()
        self.close_soon()
        self._thread.join()

    def _prepare(self, request: Request, prepare: Callable[[], None]) -> None:
        """Ends no request itself: a callback might close the engine, which waits for this thread."""
        try:
            if not request.done:
                prepare()
                self._inbox.put(partial(self._scheduler.add, request))
        except BaseException as error:  # a panic in a library's Rust is no Exception
            self._inbox.put(partial(request.end, "cancelled", as_error(error)))

    def _through_door(self, enter: Callable[[], None]) -> None:
        self.check_process()
        with self._door:
            if self._closed:
                raise StateError("the model is no longer active")
            enter()

    def _refuse_more(self) -> None:
        with self._door:
            self._closed = True
        for request in self._requests.copy():
            request.end("cancelled")

    def _serve(self) -> None:
        try:
            while not self._stopping:
                try:
                    self._turn()
                except Exception as error:
                    logger.exception("the engine failed, and has ended the requests that were running")
                    for request in self._requests.copy():
                        request.end("cancelled", as_error(error))
                    self._scheduler.fail(list(self._scheduler.admission.running), error)
        finally:
            self._shut_down()

    def _turn(self) -> None:
        scheduler = self._scheduler
        if not scheduler.busy and not self._tasks:
            scheduler.announce()
            self._inbox.get()()
        self._read_inbox()
        if scheduler.busy and not self._stopping:
            scheduler.step(sole_user=not self._tasks)
        if self._tasks and not self._stopping:
            scheduler.announce()
            self._advance_task()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _advance_task(self) -> None:
        task, future = self._tasks[0]
        with suppress(InvalidStateError):  # its caller has left
            try:
                if not future.cancelled():
                    next(task)
                    return
                task.close()
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:
                future.set_exception(as_error(error))
        self._tasks.popleft()

    def _shut_down(self) -> None:
        self._refuse_more()
        self._preparers.shutdown()
        self._read_inbox()
        for task, future in self._tasks:
            task.close()
            with suppress(InvalidStateError):
                future.set_exception(StateError("the model was deactivated during the call"))
        self._scheduler.announce()
        self._scheduler.cache.forget_pins()
        for runner in self._runners:
            runner.close()
        del self._scheduler, self._runners, self._tasks  # old streams refer to the engine, and must not keep weights
        atexit.unregister(self.close)
