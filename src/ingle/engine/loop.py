"""The one thread that talks to a runner, and how other threads hand it work."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ingle.backends.protocol import Runner
from ingle.base.errors import StateError
from ingle.base.log import log_failure
from ingle.engine.drafting import DraftModel
from ingle.engine.jobs import Call, Job, JobQueue
from ingle.engine.prefix_cache import Pin
from ingle.engine.request import Request
from ingle.engine.scheduler import Scheduler
from ingle.engine.work import Work, as_error

_PREPARERS = 4  # so that a slow grammar holds up no other request; more would only contend for the GIL
_NEWCOMERS_CREDIT = 1.0  # seconds that generation may borrow from jobs, so that a new request starts at once


class Engine:
    """Owns the runners and closes them. Every method may be called from any thread."""

    def __init__(self, runner: Runner, *, prefix_cache: bool, speculate: bool, draft: DraftModel | None = None) -> None:
        self.context_length = runner.context_length
        self._scheduler = Scheduler(runner, prefix_cache=prefix_cache, speculate=speculate, draft=draft)
        self._jobs = JobQueue(self._scheduler)
        self._runners = [runner, draft.runner] if draft else [runner]
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()  # safe even from a finalizer
        self._unfinished: set[Work] = set()
        self._job_lead = 0.0  # seconds that jobs have had beyond generation, while both had work
        self._has_newcomer = False
        self._preparers = ThreadPoolExecutor(_PREPARERS, "ingle-preparer")  # starts threads only when it is used
        self._closed = self._stopping = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="ingle-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a daemon thread must not be inside a kernel when the interpreter frees its arrays

    @property
    def active_requests(self) -> int:
        return sum(not work.done for work in self._unfinished.copy())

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
        if prepare:
            self._submit(request, lambda: self._preparers.submit(self._prepare, request, prepare))
        else:
            self._submit(request, lambda: self._inbox.put(partial(self._add, request)))

    def submit_job(self, job: Job[Any]) -> None:
        self._submit(job, lambda: self._inbox.put(partial(self._jobs.add, job)))

    def result_of[T](self, job: Job[T]) -> T:
        """Waits for a job. An interrupt cancels it."""
        self.check_process()
        try:
            while not job.done:
                job.wait(job.on_done, lambda: job.done)
        finally:
            job.cancel()
        return job.result()

    def run_with_state[T](self, function: Callable[[Scheduler], T]) -> T:
        """Calls a function that saves or restores KV state on the engine's thread, between two steps."""
        self.check_process()
        with suppress(AttributeError):  # the engine has shut down, as submitting will say
            self._scheduler.runner.fingerprint  # noqa: B018 (the first time hashes the model, so not on that thread)
        self.submit_job(job := Call(function))
        return self.result_of(job)

    def cancel_soon(self, work: Work) -> None:
        """Takes no lock, so a finalizer may call it."""
        work.abandoned = True
        self._inbox.put(work.cancel)
        self._interrupt()

    def release(self, pin: Pin) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put(lambda: self._scheduler.cache.unpin(pin))

    def close_soon(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def close(self) -> None:
        """Cancels every request, and returns once the runners are closed."""
        if self.inherited:
            self._cancel_all()
            return
        if threading.current_thread() is self._thread:
            raise StateError("a model cannot be deactivated from one of its own streams' callbacks")
        self._refuse_more()
        self.close_soon()
        self._thread.join()

    def _submit(self, work: Work, enqueue: Callable[[], object]) -> None:
        """Needs no lock: either closing finds the work among the unfinished, or this finds the engine closed."""
        self.check_process()
        work.on_done.extendleft([self._interrupt, partial(self._unfinished.discard, work)])
        self._unfinished.add(work)
        if self._closed:
            work.cancel()
            raise StateError("the model is no longer active")
        try:
            enqueue()
        except RuntimeError as error:  # the preparers have shut down, or no thread could start
            work.cancel(as_error(error))

    def _add(self, request: Request) -> None:
        self._scheduler.add(request)
        self._has_newcomer = True

    def _interrupt(self) -> None:
        if scheduler := getattr(self, "_scheduler", None):  # which is gone once the engine has shut down
            scheduler.interrupter.check()

    def _prepare(self, request: Request, prepare: Callable[[], None]) -> None:
        """Ends no request itself: a callback might close the engine, which waits for this thread."""
        try:
            if not request.done:
                prepare()
                self._inbox.put(partial(self._add, request))
        except BaseException as error:  # a panic in a library's Rust is no Exception
            self._inbox.put(partial(request.cancel, as_error(error)))

    def _refuse_more(self) -> None:
        self._closed = True
        self._cancel_all()

    def _cancel_all(self) -> None:
        for work in self._unfinished.copy():
            work.cancel(StateError("the model was deactivated during the call") if isinstance(work, Job) else None)

    def _serve(self) -> None:
        try:
            while not self._stopping:
                try:
                    self._turn()
                except Exception as error:
                    log_failure("the engine failed, and has ended the requests that were running", error)
                    for work in self._unfinished.copy():
                        work.cancel(as_error(error))
                    self._scheduler.fail(list(self._scheduler.admission.running), error)
        finally:
            self._shut_down()

    def _turn(self) -> None:
        """One step of generation or one piece of a job. While both have work, each gets half of the time."""
        scheduler, jobs = self._scheduler, self._jobs
        if not scheduler.busy and not jobs.jobs:
            scheduler.announce()
            self._inbox.get()()
        self._read_inbox()
        if self._stopping:
            return
        contended, started = scheduler.busy and jobs.jobs, time.perf_counter()
        if jobs.jobs and (not contended or self._job_lead <= -_NEWCOMERS_CREDIT * self._has_newcomer):
            scheduler.retire_finished()  # a session's turn that has just been stopped goes to its pin
            scheduler.announce()
            jobs.advance()
            self._job_lead = self._job_lead + time.perf_counter() - started if contended else 0.0
        elif scheduler.busy:
            jobs.drop_finished()
            self._has_newcomer = False
            scheduler.step(sole_user=not jobs.jobs)
            self._job_lead = self._job_lead - (time.perf_counter() - started) if contended else 0.0

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _shut_down(self) -> None:
        self._refuse_more()
        self._preparers.shutdown()
        self._read_inbox()
        self._jobs.drop_finished()
        self._scheduler.announce()
        for runner in self._runners:
            runner.close()
        del self._scheduler, self._runners, self._jobs  # old streams refer to the engine, and must not keep weights
        atexit.unregister(self.close)
