"""One POST request, from its body to the last byte of the answer or the client's departure."""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field

import anyio
from anyio import to_thread
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

import ingle
from ingle.server.errors import error_response
from ingle.server.metrics import Meters
from ingle.server.pool import ModelPool
from ingle.wire.base import Generation, Json, Request, Writer, finished
from ingle.wire.decoding import parse_json
from ingle.wire.endpoints import ENDPOINTS
from ingle.wire.failures import Failure, Refusal

STALL_SECONDS = 60.0  # a client that neither sends nor reads for this long loses its place

_CLIENT_LEFT = 499  # only ever a label in the metrics
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger("ingle.server")


@dataclass
class Service:
    """What all requests to one app share. Only the event loop touches it."""

    pool: ModelPool
    meters: Meters
    max_requests: int
    max_body_bytes: int
    in_flight: set[_Exchange] = field(default_factory=set)


@dataclass
class Endpoint:
    """The ASGI app of one path."""

    service: Service
    path: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self, scope, receive, send)
        self.service.in_flight.add(exchange)
        try:
            await exchange.run()
        finally:
            exchange.settle()


class _Exchange:
    def __init__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._status = _CLIENT_LEFT
        self._service = endpoint.service
        self._path = endpoint.path
        self._scope = scope
        self._receive = receive
        self._raw_send = send
        self._writer: Writer | None = None  # set once a streamed response has begun

    async def run(self) -> None:
        try:
            if len(self._service.in_flight) > self._service.max_requests:
                raise Refusal(429, "queue_full", f"{self._service.max_requests} requests are already running or queued")
            body = await self._read_body()
        except Refusal as refusal:
            await self._fail(refusal)
            return
        except ClientDisconnect:
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._serve, body, tasks.cancel_scope)
            while (await self._receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

    def settle(self) -> None:
        """Gives up the place in the queue, and counts the request. Only the first call does anything."""
        if self in self._service.in_flight:
            self._service.in_flight.remove(self)
            self._service.meters.requests.labels(self._path, self._status).inc()

    async def _read_body(self) -> bytes:
        limit = self._service.max_body_bytes
        too_large = Refusal(413, "request_too_large", f"the body is larger than {limit:,} bytes")
        http = HttpRequest(self._scope, self._receive)
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        with anyio.move_on_after(STALL_SECONDS) as wait:
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                wait.deadline = anyio.current_time() + STALL_SECONDS
            return bytes(body)
        raise Refusal(408, "timeout", "the body stopped arriving")

    async def _serve(self, body: bytes, exchange: anyio.CancelScope) -> None:
        try:
            try:
                await self._answer(await to_thread.run_sync(self._parse, body))
            except ClientDisconnect:
                raise
            except Exception as error:
                await self._fail(error)
        except ClientDisconnect:
            pass
        exchange.cancel()

    def _parse(self, body: bytes) -> Request:
        return ENDPOINTS[self._path].parse(parse_json(body, "the body"))

    async def _answer(self, request: Request) -> None:
        pool = self._service.pool
        name, model = pool.find(request.model)
        lease: AbstractAsyncContextManager[None] = pool.lease(model) if request.NEEDS_WEIGHTS else nullcontext()
        async with lease:
            if isinstance(request, Generation):
                await self._generate(request, model, name)
            else:
                await self._respond(await to_thread.run_sync(lambda: _json_response(request.answer(model, name))))

    async def _generate(self, request: Generation, model: ingle.Model, name: str) -> None:
        with ExitStack() as cleanup:
            streams = await to_thread.run_sync(request.start, model, cleanup)
            if request.stream:
                await self._relay(request.writer(name), streams)
            replies = [finished(await stream) for stream in streams]
        for reply in replies:
            self._service.meters.observe(model, reply)
        if self._writer:
            await self._send_events(self._writer.end(replies), end=200)
        else:
            await self._respond(await to_thread.run_sync(lambda: _json_response(request.respond(replies, name))))

    async def _relay(self, writer: Writer, streams: Sequence[ingle.Stream]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        self._writer = writer
        await self._send_events(writer.begin(sum(stream.prompt_tokens for stream in streams)))
        for index, stream in enumerate(streams):
            async for event in stream.events():
                await self._send_events(writer.push(index, event))

    async def _fail(self, error: Exception) -> None:
        failure = Failure.of(error)
        if failure.status >= 500:
            _log.error("%s failed: %s", self._path, failure.message, exc_info=not isinstance(error, ingle.Error))
        if self._writer:
            await self._send_events([self._writer.fail(error)], end=failure.status)
        else:
            await self._respond(error_response(self._scope, failure))

    async def _respond(self, response: Response) -> None:
        self._status = response.status_code
        await response(self._scope, self._receive, self._send)

    async def _send_events(self, events: Iterable[Json], end: int | None = None) -> None:
        """`end` closes the response, and is the status that it counts as."""
        assert self._writer
        mark = self._writer.END_MARK
        lines = [("" if mark else f"event: {event['type']}\n") + f"data: {_dumps(event)}\n\n" for event in events]
        if end:
            self._status = end
            lines += [f"data: {mark}\n\n"] if mark else []
        await self._send({"type": "http.response.body", "body": "".join(lines).encode(), "more_body": not end})

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.settle()  # before the last byte, or the client's next request could find its own place still taken
        try:
            with anyio.fail_after(STALL_SECONDS):
                await self._raw_send(message)
        except OSError as error:  # a timeout, or how an ASGI server says that the connection is gone
            raise ClientDisconnect from error


def _dumps(value: Json) -> str:
    """ASCII, so that no character of a reply can pass for a line end or reach a terminal as a control code."""
    return json.dumps(value, separators=(",", ":"))


def _json_response(value: Json) -> Response:
    return Response(_dumps(value), media_type="application/json")
