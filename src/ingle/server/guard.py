"""Decides who may talk to the server, and tells callers apart."""

import hashlib
import hmac
import ipaddress
import json
import os
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ingle import InvalidRequestError
from ingle.server.errors import error_response
from ingle.wire.failures import Failure

CALLER = "ingle.caller"  # the key in an admitted request's scope


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_keys(given: str | Collection[str] | None) -> list[str]:
    """A string has one key to a line, because a line end is the one separator that no key in a header can hold."""
    given = os.environ.get("INGLE_API_KEY", "") if given is None else given
    if given == "":
        return []
    keys = [key for line in (given.split("\n") if isinstance(given, str) else given) if (key := line.strip(" \t\r\n"))]
    if not keys:
        raise InvalidRequestError("api_key or INGLE_API_KEY is given, but holds no key")
    return keys


class Guard:
    """A web page can send requests to loopback, and read the answers if it points its own name at 127.0.0.1.

    The first shows in the Origin header and the second in Host.
    """

    def __init__(self, app: ASGIApp, keys: Collection[str], hosts: Collection[str], origins: Collection[str]) -> None:
        self._app = app
        self._keys = [_digest(key.encode()) for key in keys]
        self._hosts = {host.lower() for host in hosts}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif failure := self._objection(scope):
            await error_response(scope, failure)(scope, receive, send)
        else:
            await self._app({**scope, CALLER: self._caller(scope)}, receive, send)

    def _objection(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        host = _hostname("//" + headers.get("host", ""))
        if not (is_loopback(host) or self._hosts & {host, "*"}):
            return Failure(403, "foreign_host", "this Host is not allowed; see --allow-host")
        origin = headers.get("origin")
        if origin is not None and not (is_loopback(_hostname(origin)) or self._origins & {origin, "*"}):
            return Failure(403, "foreign_origin", "this Origin is not allowed; see --allow-origin")
        if not (self._caller(scope) or scope["path"].removeprefix(scope.get("root_path", "")) == "/health"):
            return Failure(401, "invalid_api_key", "the API key is missing or wrong")
        return None

    def _caller(self, scope: Scope) -> str | None:
        """None if a key is needed, and none of those offered is right."""
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        texts = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        offered = [_digest(text.encode("latin-1")) for text in texts if text]
        if self._keys:
            matches = [key for one in offered for key in self._keys if hmac.compare_digest(one, key)]  # no early exit
            return json.dumps(["key", matches[0]]) if matches else None
        # Anyone can write a header, so headers only divide an address's callers further.
        address, _ = scope.get("client") or (None, None)
        return json.dumps(["address", address, headers.getlist("x-forwarded-for"), offered[:1]])


def _digest(key: bytes) -> str:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).hexdigest()


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
