"""The routes, and what stands in front of them."""

import math
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ingle import InvalidRequestError, Model, UnsupportedModelError
from ingle.server.errors import error_response
from ingle.server.exchange import Endpoint, Service
from ingle.server.guard import Guard, read_keys
from ingle.server.metrics import Meters
from ingle.server.pool import ModelPool, Served
from ingle.server.workers import Workers
from ingle.wire.base import Json
from ingle.wire.endpoints import ENDPOINTS
from ingle.wire.failures import Failure, Refusal

MAX_REQUESTS = 256
MAX_BODY_BYTES = 32 << 20


def create_app(
    models: Mapping[str, Model],
    *,
    api_key: str | Collection[str] | None = None,
    memory_bytes: int | None = None,
    max_requests: int = MAX_REQUESTS,
    max_body_bytes: int = MAX_BODY_BYTES,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
) -> Starlette:
    """An app that serves `models` by name. It activates and evicts them, and unloads them when it shuts down.

    `api_key` is one key or several, and defaults to INGLE_API_KEY. Without `memory_bytes` no model is evicted.
    Loopback hosts and origins are always allowed, and "*" allows all.
    """
    if not models:
        raise InvalidRequestError("give at least one model to serve")
    for name, model in models.items():
        if model.info.problem:
            raise UnsupportedModelError(f"{name}: {model.info.problem}")
    pool = ModelPool(models, math.inf if memory_bytes is None else memory_bytes)
    service = Service(pool, Meters(pool.served), Workers(max_requests), max_requests, max_body_bytes)
    service.meters.in_flight.set_function(lambda: len(service.in_flight))
    started = int(time.time())

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = prometheus_client.generate_latest(service.meters.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def list_models(request: Request) -> Response:
        cards = [_card(served, started) for served in pool.served]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return JSONResponse({"object": "list", "data": cards} | page)

    async def show_model(request: Request) -> Response:
        return JSONResponse(_card(pool.find(request.path_params["name"]), started))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await pool.close()

    middleware = [Middleware(Guard, read_keys(api_key), allowed_hosts, allowed_origins)]
    if allowed_origins:  # outermost, because a browser's preflight carries no key
        cors = Middleware(CORSMiddleware, allow_origins=list(allowed_origins), allow_methods=["*"], allow_headers=["*"])
        middleware.insert(0, cors)
    return Starlette(
        routes=[
            *(Route(path, Endpoint(service, path), methods=["POST"]) for path in ENDPOINTS),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=middleware,
        exception_handlers={HTTPException: _refuse, Refusal: _refuse},
        lifespan=lifespan,
    )


def _card(served: Served, created: int) -> Json:
    """A model's entry, with the fields of both APIs."""
    return {
        "id": served.name,
        "object": "model",
        "created": created,
        "owned_by": "ingle",
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "context_length": served.model.info.context_length,
        "state": served.model.state.name.lower(),
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(request.scope, Failure.of(error))
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}"
    response = error_response(request.scope, Failure(error.status_code, "unknown_url", message))
    response.headers.update(error.headers or {})
    return response
