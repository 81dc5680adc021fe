"""A request under way, read with `for` or `async for`."""

from collections.abc import Callable, Generator
from typing import Any, Self

from ingle.engine.locks import ProcessLock, holding
from ingle.engine.loop import Engine
from ingle.engine.work import Listeners
from ingle.reply import Event, Reply
from ingle.transcript import Transcript


class Stream:
    """Iterating gives the first choice's answer as text. Closing or dropping the stream cancels it.

    The engine never waits for a reader: what has not been read yet is kept.
    """

    def __init__(self, transcript: Transcript, engine: Engine, model: object) -> None:
        self._transcript, self._request, self._engine = transcript, transcript.request, engine
        self._model = model  # dropping the model would end the stream
        self._positions = dict[str, int]()  # of each way of iterating that has been used
        self._reading = ProcessLock()

    @property
    def done(self) -> bool:
        """Whether generation has ended, so that `reply` will not wait."""
        return self._request.done

    @property
    def prompt_tokens(self) -> int:
        """Waits until the prompt has been tokenized, which only a stream started on an event loop may not be yet."""
        request = self._request
        while not (request.prompt or request.done):
            self._wait(request.on_pieces, lambda: bool(request.prompt or request.done))
        return len(request.prompt)

    @property
    def reply(self) -> Reply:
        """Waits for the end."""
        while not self._request.done:
            self._wait(self._request.on_done, lambda: self._request.done)
        self._transcript.final = True
        reply, error = self._transcript.outcome()
        if error:
            raise error
        return reply

    def events(self) -> Events:
        """Every event of every choice, for `for` or `async for`."""
        return Events(self)

    @holding("_reading")
    def stop(self) -> None:
        """Ends generation now. The reply, and a session, keep what iterating has given: all, if nobody iterates."""
        was_final, self._transcript.final = self._transcript.final, True
        self._request.end("stop")
        if self._positions and not (was_final or self._transcript.cancelled):
            self._transcript.keep_only(max(self._positions.values()))

    def cancel(self) -> None:
        """Ends generation now. A session forgets the whole turn. Does nothing once the end has been read."""
        if not self._transcript.final:
            self._transcript.cancelled = True
        self._request.end("cancelled")

    def close(self) -> None:
        self.cancel()

    async def aclose(self) -> None:
        self.cancel()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        """Calls it once when generation ends, on the thread that ends it. That may be the engine's: do not block."""
        self._request.on_done.append(callback)
        if self._request.done:
            self._request.announce()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return self._next("text").text

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return (await self._next_async("text")).text

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._reply_async().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._transcript.final:  # may run on any thread at any point, so it takes no lock
            self._transcript.cancelled = True
            self._engine.cancel_soon(self._request)

    def _next(self, view: str) -> Event:
        while True:
            done = self._request.done
            if event := self._take(view):
                return event
            if done:
                self.reply  # noqa: B018 (raises the error that ended the request)
                raise StopIteration
            self._wait(self._request.on_pieces, self._has_news)

    async def _next_async(self, view: str) -> Event:
        while True:
            done = self._request.done
            if event := self._take(view):
                return event
            if done:
                await self
                raise StopAsyncIteration
            await self._wait_async(self._request.on_pieces, self._has_news)

    async def _reply_async(self) -> Reply:
        while not self._request.done:
            await self._wait_async(self._request.on_done, lambda: self._request.done)
        return self.reply

    def _has_news(self) -> bool:
        return self._transcript.behind or self._request.done

    @holding("_reading")
    def _take(self, view: str) -> Event | None:
        self._transcript.catch_up()
        events = self._transcript.events
        while self._positions.setdefault(view, 0) < len(events):
            event = events[self._positions[view]]
            self._positions[view] += 1
            if view == "events" or (event.kind == "text" and event.text and not event.choice):
                return event
        return None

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


class Events:
    """A stream's events. It keeps the stream alive."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return self._stream._next("events")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await self._stream._next_async("events")

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        self._stream.close()
