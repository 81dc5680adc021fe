"""Decides who may talk to the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ingle.server.errors import error_response
from ingle.wire.failures import Failure


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """A web page can send requests to loopback, and read the answers if it points its own name at 127.0.0.1.

    The first shows in the Origin header and the second in Host.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app = app
        self._key_digest = _digest(api_key.encode()) if api_key else None
        self._hosts = {host.lower() for host in hosts}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._objection(scope) if scope["type"] == "http" else None
        await (error_response(scope, failure) if failure else self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        host = _hostname("//" + headers.get("host", ""))
        if not (is_loopback(host) or self._hosts & {host, "*"}):
            return Failure(403, "foreign_host", "this Host is not allowed; see --allow-host")
        origin = headers.get("origin")
        if origin is not None and not (is_loopback(_hostname(origin)) or self._origins & {origin, "*"}):
            return Failure(403, "foreign_origin", "this Origin is not allowed; see --allow-origin")
        if self._key_digest is None or scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(_digest(key.encode("latin-1")), self._key_digest) for key in offered):
            return Failure(401, "invalid_api_key", "the API key is missing or wrong")
        return None


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
