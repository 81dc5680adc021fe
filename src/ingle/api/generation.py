"""The handle of a submitted request. It alone decides how the request ends; streams and sessions only ask it.

The engine runs ahead of its reader, so a request may be done before the reader knows. A cancel therefore still counts
until the outcome is final, which it becomes when the reader has seen the end, stops, or starts a session's next turn.
"""

import sys
from collections.abc import Callable
from functools import partial

from ingle.api import prompts
from ingle.api.preparation import Preparation
from ingle.api.transcript import Transcript
from ingle.base.errors import Error
from ingle.base.options import Options
from ingle.base.reply import Metrics, Reply
from ingle.chat.format import detached
from ingle.engine.loop import Engine
from ingle.engine.prefix_cache import Pin
from ingle.engine.request import Request
from ingle.engine.work import Listeners
from ingle.loading.lifecycle import Lifecycle


def submit(
    lifecycle: Lifecycle, engine: Engine, prepare: Preparation, options: Options, pin: Pin | None = None
) -> Generation:
    """The caller's thread prepares the request, unless it runs an event loop: then the engine's helper threads do."""
    tokenizer, info, deferred = lifecycle.language.tokenizer, lifecycle.info, _in_event_loop()
    prompts.check_options(options, info, tokenizer.vocab_size)
    request = Request(detached(options) if deferred else options, tokenizer, engine.context_length, pin)
    transcript = Transcript(request, info.name)
    # This refers to neither the model nor the handle, so dropping those cancels a request that is being prepared.
    begin = partial(_begin, request, transcript, prepare, lifecycle.take_load_time)
    if not deferred:
        begin()
    generation = Generation(engine, request, transcript)
    engine.submit(request, begin if deferred else None)
    return generation


def _begin(request: Request, transcript: Transcript, prepare: Preparation, load_time: Callable[[], float]) -> None:
    prepared = prepare(request.options)
    transcript.new_parser = prepared.new_parser
    request.begin(prepared.prompt)
    transcript.preparation = prepared.metrics + Metrics(load_time=load_time())


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")  # slow to import, and no loop runs without it
    try:
        return bool(asyncio and asyncio.get_running_loop())
    except RuntimeError:
        return False


class Generation:
    def __init__(self, engine: Engine, request: Request, transcript: Transcript) -> None:
        self._engine, self._request, self.transcript = engine, request, transcript
        self._is_final = self._is_cancelled = False

    @property
    def done(self) -> bool:
        return self._request.done

    @property
    def prompt_tokens(self) -> int:
        request = self._request
        while not (request.prompt or request.done):
            self._wait(request.on_pieces, lambda: bool(request.prompt or request.done))
        return len(request.prompt)

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        self._request.on_done.append(callback)
        if self.done:
            self._request.announce()

    def stop(self, events_read: int | None) -> None:
        """Ends now, and keeps the events that were read: all of them, if that number is None."""
        was_final, self._is_final = self._is_final, True
        self._request.end("stop")
        if events_read is not None and not (was_final or self._is_cancelled):
            self.transcript.keep_only(events_read)

    def cancel(self) -> None:
        if not self._is_final:
            self._is_cancelled = True
        self.cancel_if_running()

    def cancel_if_running(self) -> None:
        self._request.cancel()

    def abandon(self) -> None:
        """A cancel that takes no lock, since a finalizer may run on any thread at any point."""
        if not self._is_final:
            self._is_cancelled = True
            self._engine.cancel_soon(self._request)

    __del__ = abandon  # Ctrl-C may strike before a stream holds the handle

    def settle(self) -> bool:
        """Makes the outcome final if the request is done, and says whether it is."""
        if self._is_cancelled:  # `abandon` leaves this to the engine, which may not have got to it
            self._request.cancel()
        if done := self.done:
            self._is_final = True
        return done

    def outcome(self) -> tuple[Reply, Error | None]:
        """The reply of a request that is done, and the error that ended it, if one did."""
        return self.transcript.outcome(self._is_cancelled)

    def result(self) -> Reply:
        """Waits for the end."""
        while not self.done:
            self._wait(self._request.on_done, lambda: self.done)
        self._is_final = True
        reply, error = self.outcome()
        if error:
            raise error
        return reply

    async def result_async(self) -> Reply:
        while not self.done:
            await self._wait_async(self._request.on_done, lambda: self.done)
        return self.result()

    def wait_for_text(self) -> None:
        self._wait(self._request.on_pieces, self._has_news)

    async def wait_for_text_async(self) -> None:
        await self._wait_async(self._request.on_pieces, self._has_news)

    def _has_news(self) -> bool:
        return self.transcript.behind or self.done

    def _wait(self, listeners: Listeners, ready: Callable[[], bool]) -> None:
        self._engine.check_process()
        try:
            self._request.wait(listeners, ready)
        except BaseException:  # Ctrl-C. Whether the turn stands is for the `stop` or `cancel` that follows
            self._request.end("stop")
            raise

    async def _wait_async(self, listeners: Listeners, ready: Callable[[], bool]) -> None:
        import asyncio  # slow to import, and only those who have imported it get here

        self._engine.check_process()
        try:
            await self._request.wait_async(listeners, ready)
        except asyncio.CancelledError:
            self.cancel()
            raise
