"""Errors as HTTP responses."""

from starlette.responses import JSONResponse
from starlette.types import Scope

from ingle.wire.failures import Failure

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(scope: Scope, failure: Failure) -> JSONResponse:
    """In the shape that the client's library reads."""
    body = failure.to_anthropic() if "/v1/messages" in scope["path"] else failure.to_openai()
    return JSONResponse(body, failure.status, _HEADERS.get(failure.status))
