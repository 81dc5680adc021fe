"""The statuses of ingle.h, and which one an exception becomes."""

from enum import IntEnum

from ingle import Error

ABI_VERSION = 1


class Status(IntEnum):
    """Where an ingle error has a status, that is its `code` in capitals."""

    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 2
    INVALID_HANDLE = 3
    OUT_OF_BOUNDS = 4
    INVALID_REQUEST = 5
    CONTEXT_LENGTH_EXCEEDED = 6
    MODEL_FILE = 7
    UNSUPPORTED_MODEL = 8
    INVALID_STATE = 9
    TEMPLATE = 10
    GRAMMAR = 11
    OUT_OF_MEMORY = 12
    TIMEOUT = 13
    RUNTIME_UNAVAILABLE = 14
    INTERNAL = 15


class Failure(Exception):
    """A call's status and message, and the number that its output parameter gets even so."""

    def __init__(self, status: Status, message: str, output: int = 0) -> None:
        super().__init__(message)
        self.status, self.output = status, output


def describe(error: Exception) -> tuple[Status, str]:
    if isinstance(error, Failure):
        return error.status, str(error)
    if isinstance(error, Error):
        return Status.__members__.get(error.code.upper(), Status.INTERNAL), str(error)
    return Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else Status.INTERNAL, repr(error)
