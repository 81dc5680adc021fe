"""`ingle serve`."""

import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import uvicorn
from cyclopts import Parameter, validators

from ingle import InvalidRequestError, Model
from ingle.backends.machine import available_bytes, reservable_bytes
from ingle.cli import terminal
from ingle.cli.flags import NO_MODEL_FLAGS, ModelFlags, Size, Switch
from ingle.server.app import MAX_BODY_BYTES, MAX_REQUESTS, create_app
from ingle.server.guard import is_loopback, read_keys


def serve(
    *models: str,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8080,
    memory_bytes: Size = None,
    keep_warm: Switch = False,
    max_requests: Annotated[int, Parameter(validator=validators.Number(gte=1))] = MAX_REQUESTS,
    max_body_bytes: Size = MAX_BODY_BYTES,
    drain_seconds: int = 120,
    allow_host: list[str] | None = None,
    allow_origin: list[str] | None = None,
    allow_unauthenticated: Switch = False,
    config: ModelFlags = NO_MODEL_FLAGS,
) -> None:
    """Serve models to OpenAI and Anthropic clients.

    Args:
        models: Each is a GGUF file, a folder or owner/repo[:QUANT], with NAME= in front to choose its name.
        host: Any address but loopback needs INGLE_API_KEY (one key to a line) or --allow-unauthenticated.
        port: 0 picks a free one.
        memory_bytes: The budget for all models, such as 8GB. By default, the memory available now.
        keep_warm: Evicted models keep their weights in memory while the budget allows.
        max_requests: Requests running or queued, beyond which the answer is 429.
        max_body_bytes: The largest request, beyond which the answer is 413.
        drain_seconds: How long running requests may take to finish after SIGTERM.
        allow_host: A further name for this server, such as a proxy's. Repeatable.
        allow_origin: A web origin that may call this server. Repeatable.
        allow_unauthenticated: Let anyone who can reach the address use the server.
    """
    if not models:
        raise InvalidRequestError("give at least one MODEL to serve")
    addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, _, _, _, address = addresses[0]
    private = is_loopback(str(address[0]))
    if not (private or read_keys(None) or allow_unauthenticated):
        raise InvalidRequestError(
            f"{host} is open to other machines: set INGLE_API_KEY or pass --allow-unauthenticated"
        )

    budget = available_bytes() if memory_bytes is None else memory_bytes
    named = _open(models, config, budget, keep_warm)
    app = create_app(
        named,
        memory_bytes=budget,
        max_requests=max_requests,
        max_body_bytes=max_body_bytes or 0,
        allowed_hosts=allow_host or (() if private else ["*"]),
        allowed_origins=allow_origin or (),
    )
    with socket.create_server(address, family=family, backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it: tokens leave at once
        first = next(iter(named.values()))
        first.warm()
        first.activate()
        # With proxy headers, any local client could pass for another address, and so reach its cache.
        settings = uvicorn.Config(
            app, log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=drain_seconds
        )
        server = uvicorn.Server(settings)
        # uvicorn raises the signal again once it has drained. With a handler in place, the exit status is then 0.
        signal.signal(signal.SIGTERM, server.handle_exit)
        shown_host = f"[{host}]" if ":" in host else host
        listed = ", ".join(_names(spec)[0][0] for spec in models)
        terminal.note(f"Serving {listed} at http://{shown_host}:{listener.getsockname()[1]}/v1")
        server.run([listener])


def _open(specs: Sequence[str], config: ModelFlags, budget: int, keep_warm: bool) -> dict[str, Model]:
    """Unless told otherwise, the caches share half of what the largest model's weights leave of the budget."""
    named = [_names(spec) for spec in specs]
    cache_bytes = config.cache_bytes
    if cache_bytes is None:
        largest = max(config.open(source).info.weight_bytes for _, source in named)
        if largest >= budget:
            raise InvalidRequestError(f"the weights need {largest:,} bytes, but the memory budget is {budget:,}")
        # Under `ulimit -v` addresses run out first, as a cache reserves its size for each kind of state.
        cache_bytes = min(budget - largest, (reservable_bytes() - largest) // 2) // (2 * len(specs))
    models: dict[str, Model] = {}
    for names, source in named:
        if names[0] in models:
            raise InvalidRequestError(f"two models are called {names[0]}; tell them apart with NAME=MODEL")
        model = config.open(source, cache_bytes=cache_bytes, keep_warm=keep_warm)
        models |= {name: model for name in names if name not in models}
    return models


def _names(spec: str) -> tuple[list[str], str]:
    """The names that a model answers to, the listed one first, and its source."""
    path = Path(spec)
    if path.exists():
        return [path.resolve().name.removesuffix(".gguf") if path.is_dir() else path.stem, path.name, spec], spec
    name, _, source = spec.partition("=")
    return [name], source or spec
