"""Runs a request on its model, holding the model no longer than it computes and a thread only for CPU work."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

import anyio
import numpy as np
from anyio.streams.memory import MemoryObjectSendStream
from numpy.typing import NDArray

from ingle import Model, RequestTimeoutError, Stream
from ingle.engine.work import on_loop
from ingle.server.pool import ModelPool
from ingle.server.workers import Work
from ingle.wire.base import MAX_INPUTS, Generation, Json, Request
from ingle.wire.embeddings import Embeddings

if TYPE_CHECKING:
    from ingle import Job

PROMPTS_AT_ONCE = 16  # each prompt is a request to the engine, and a long list must not take every share and place


class Run:
    """Leaving it as a context manager cancels whatever it has started, or is about to start on another thread."""

    def __init__(self, pool: ModelPool, model: Model, work: Work, arrived: float) -> None:
        self._pool, self._model, self._work, self._arrived = pool, model, work, arrived
        self._over = Future[None]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set_result(None)

    async def answer(self, request: Request, name: str) -> Json:
        """For any request but a generation."""
        model, work = self._model, self._work
        async with self._in_time(request):
            if not isinstance(request, Embeddings):
                await self._pool.read_tokenizer(model)
                return await work.run(request.answer, model, name)
            async with self._pool.lease(model):
                inputs = await work.collect(request.encode(model))
                job = await work.run(self._start_embedding, request, inputs)
                rows = await job
        return await work.run(request.respond, model, inputs, rows, name)

    @asynccontextmanager
    async def generate(self, request: Generation) -> AsyncIterator[AsyncIterator[Stream]]:
        """Each prompt's stream, as it starts. Generation goes on, and frees the model, however slowly they are read."""
        sender, streams = anyio.create_memory_object_stream[Stream](MAX_INPUTS)
        try:
            with sender, streams:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._generate, request, sender)
                    yield streams
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _generate(self, request: Generation, sender: MemoryObjectSendStream[Stream]) -> None:
        room = asyncio.Semaphore(PROMPTS_AT_ONCE)
        async with self._in_time(request), self._pool.lease(self._model):
            await self._work.collect(request.check(self._model))
            unopened = request.open_streams(self._model)
            while await room.acquire() and (stream := await self._work.run(self._start_next, unopened)):
                _when_done(stream, room.release)
                sender.send_nowait(stream)
            for _ in range(PROMPTS_AT_ONCE - 1):  # the last turn of the loop took one place
                await room.acquire()
        sender.close()

    def _start_next(self, unopened: Iterator[Stream]) -> Stream | None:
        stream = next(unopened, None)
        return stream and self._own(stream)

    def _start_embedding(self, request: Embeddings, inputs: list[list[int]]) -> Job[NDArray[np.float32]]:
        return self._own(self._model.start_embed(inputs, request.truncate, **request.engine_options))

    def _own[T: Stream | Job[Any]](self, started: T) -> T:
        self._over.add_done_callback(lambda _: started.cancel())
        return started

    @asynccontextmanager
    async def _in_time(self, request: Request) -> AsyncIterator[None]:
        """The engine's own clock would start only once the request had reached it."""
        timeout = request.timeout or self._model.options.timeout
        with anyio.move_on_at(timeout and self._arrived + timeout) as wait:
            yield
        if wait.cancelled_caught:
            raise RequestTimeoutError(f"the request ran past its timeout of {timeout:g} s")


async def ended(stream: Stream) -> None:
    """Unlike awaiting the stream, this does not build the reply on the event loop."""
    done = asyncio.Event()
    _when_done(stream, done.set)
    await done.wait()


def _when_done(stream: Stream, callback: Callable[[], None]) -> None:
    stream.add_done_callback(on_loop(asyncio.get_running_loop(), callback))
