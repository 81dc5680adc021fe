"""One POST request, from its body to the last byte of the answer or the client's departure."""

import logging
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

import ingle
from ingle.server.errors import error_response
from ingle.server.guard import CALLER
from ingle.server.metrics import Meters
from ingle.server.pool import ModelPool
from ingle.server.running import Run, ended
from ingle.server.workers import Work, Workers
from ingle.wire.base import Generation, Json, Request, Writer, finished
from ingle.wire.decoding import parse_json
from ingle.wire.encoding import dumps, dumps_in_pieces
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
    workers: Workers
    max_requests: int
    max_body_bytes: int
    in_flight: set[_Exchange] = field(default_factory=set)

    def is_full(self, caller: str) -> bool:
        """Counts the new request. One caller's flood must not shut out those who hold less than an equal share."""
        if len(self.in_flight) <= self.max_requests:
            return False
        held = Counter(exchange.caller for exchange in self.in_flight)
        return held[caller] * len(held) > self.max_requests or len(self.in_flight) > 2 * self.max_requests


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
        self.caller: str = scope[CALLER]
        self._arrived = anyio.current_time()
        self._status = _CLIENT_LEFT
        self._service = endpoint.service
        self._path = endpoint.path
        self._scope = scope
        self._receive = receive
        self._raw_send = send
        self._writer: Writer | None = None  # set once a streamed response has begun

    async def run(self) -> None:
        try:
            if self._service.is_full(self.caller):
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
                await self._answer(body)
            except ClientDisconnect:
                raise
            except Exception as error:
                await self._fail(error)
        except ClientDisconnect:
            pass
        exchange.cancel()

    def _parse(self, body: bytes) -> Request:
        return ENDPOINTS[self._path].parse(parse_json(body, "the body"), self.caller)

    async def _answer(self, body: bytes) -> None:
        pool, work = self._service.pool, Work(self._service.workers, self.caller, len(body))
        request = await work.run(self._parse, body)
        if request.may_compile:
            work.expect_heavy()
        name, model = pool.find(request.model)
        with Run(pool, model, work, self._arrived) as run:
            if isinstance(request, Generation):
                replies = await self._generate(request, run, work, name)
                for reply in replies:
                    self._service.meters.observe(model, reply)
                if self._writer:
                    await self._send_events(await work.collect(self._writer.end(replies)), end=200)
                    return
                document = await work.run(request.respond, replies, name)
            else:
                document = await run.answer(request, name)
        pieces = await work.collect(piece.encode() for piece in dumps_in_pieces(document))
        await self._respond(Response(b"".join(pieces), media_type="application/json"))

    async def _generate(self, request: Generation, run: Run, work: Work, name: str) -> list[ingle.Reply]:
        replies: list[ingle.Reply] = []
        async with run.generate(request) as streams:
            async for stream in streams:
                if request.stream:
                    await self._relay(self._writer or await self._begin(request, name, stream), len(replies), stream)
                await ended(stream)
                replies.append(await work.run(_whole_reply, stream))
        return replies

    async def _begin(self, request: Generation, name: str, first: ingle.Stream) -> Writer:
        writer = request.writer(name)
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        self._writer = writer
        await self._send_events(writer.begin(first.prompt_tokens))
        return writer

    async def _relay(self, writer: Writer, index: int, stream: ingle.Stream) -> None:
        async for event in stream.events():
            await self._send_events(writer.push(index, event))
            await checkpoint()  # neither call lets other requests run while there is a backlog

    async def _fail(self, error: Exception) -> None:
        failure = Failure.of(error)
        if failure.status >= 500:
            origin = _origin(error) if failure.code == "internal_error" else ""
            _log.error("%s failed: %s%s", self._path, failure.message, origin)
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
        lines = [("" if mark else f"event: {event['type']}\n") + f"data: {dumps(event)}\n\n" for event in events]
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


def _whole_reply(stream: ingle.Stream) -> ingle.Reply:
    return finished(stream.reply)


def _origin(error: BaseException) -> str:
    """A traceback without the error's message, which may quote a prompt."""
    cause = error.__cause__ or error
    return f"\n{''.join(traceback.format_tb(cause.__traceback__))}{type(cause).__name__}"
