"""Errors as HTTP statuses and as each API's error object."""

from typing import NamedTuple

import ingle
from ingle.wire.base import FieldError, Json


class Refusal(ingle.Error):
    """The server's own reason to turn a request away."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


_STATUSES = (
    (ingle.InvalidRequestError | ingle.TemplateError | ingle.GrammarError | ingle.UnsupportedModelError, 400),
    (ingle.RequestTimeoutError, 408),
    (ingle.OutOfMemoryError | ingle.StateError, 503),
)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(NamedTuple):
    status: int
    code: str
    message: str
    field: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Failure:
        if isinstance(error, Refusal):
            return cls(error.status, error.reason, str(error))
        if not isinstance(error, ingle.Error) or type(error) is ingle.Error:
            # An unforeseen error may quote anything, and one failed step ends the requests of several callers.
            return cls(500, "internal_error", f"internal error ({type(error).__name__}); see the server's log")
        status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 500)
        return cls(status, error.code, str(error), error.field if isinstance(error, FieldError) else None)

    def to_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def to_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}
