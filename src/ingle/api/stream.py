"""A request under way, read with `for` or `async for`."""

from collections.abc import Callable, Generator
from typing import Any, Self

from ingle.api.generation import Generation
from ingle.base.locks import ProcessLock, holding
from ingle.base.reply import Event, Reply


class Stream:
    """Iterating gives the first choice's answer as text. Closing or dropping the stream cancels it.

    The engine never waits for a reader: what has not been read yet is kept.
    """

    def __init__(self, generation: Generation, model: object) -> None:
        self._generation = generation
        self._model = model  # dropping the model would end the stream
        self._positions = dict[str, int]()  # of each way of iterating that has been used
        self._reading = ProcessLock()

    @property
    def done(self) -> bool:
        """Whether generation has ended, so that `reply` will not wait."""
        return self._generation.done

    @property
    def prompt_tokens(self) -> int:
        """Waits until the prompt has been tokenized, which only a stream started on an event loop may not be yet."""
        return self._generation.prompt_tokens

    @property
    def reply(self) -> Reply:
        """Waits for the end."""
        return self._generation.result()

    def events(self) -> Events:
        """Every event of every choice, for `for` or `async for`."""
        return Events(self)

    @holding("_reading")
    def stop(self) -> None:
        """Ends generation now. The reply, and a session, keep what iterating has given: all, if nobody iterates."""
        self._generation.stop(max(self._positions.values(), default=None))

    def cancel(self) -> None:
        """Ends generation now. A session forgets the whole turn. Does nothing once the end has been read."""
        self._generation.cancel()

    def close(self) -> None:
        self.cancel()

    async def aclose(self) -> None:
        self.cancel()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        """Calls it once when generation ends, on the thread that ends it. That may be the engine's: do not block."""
        self._generation.add_done_callback(callback)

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
        self._generation.abandon()

    def _next(self, view: str) -> Event:
        while True:
            done = self._generation.done
            if event := self._take(view):
                return event
            if done:
                self.reply  # noqa: B018 (raises the error that ended the request)
                raise StopIteration
            self._generation.wait_for_text()

    async def _next_async(self, view: str) -> Event:
        while True:
            done = self._generation.done
            if event := self._take(view):
                return event
            if done:
                await self
                raise StopAsyncIteration
            await self._generation.wait_for_text_async()

    async def _reply_async(self) -> Reply:
        """Holds the stream while it is awaited, since dropping it would cancel the request."""
        return await self._generation.result_async()

    @holding("_reading")
    def _take(self, view: str) -> Event | None:
        self._generation.transcript.catch_up()
        events = self._generation.transcript.events
        while self._positions.setdefault(view, 0) < len(events):
            event = events[self._positions[view]]
            self._positions[view] += 1
            if view == "events" or (event.kind == "text" and event.text and not event.choice):
                return event
        return None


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
