"""Reads the host's text and JSON from their addresses, and writes ours."""

import ctypes
import json
import math
from typing import Any

from ingle import InvalidRequestError
from ingle.capi.status import Failure, Status

MAX_INPUT_BYTES = 1 << 28


def read_text(name: str, address: int, length: int | None = None) -> str:
    """With no `length`, the text ends at its NUL."""
    if not address:
        raise Failure(Status.INVALID_ARGUMENT, f"{name} is null")
    length = len(ctypes.string_at(address)) if length is None else length
    if length > MAX_INPUT_BYTES:
        raise Failure(Status.INVALID_ARGUMENT, f"{name} has {length} bytes, and the limit is {MAX_INPUT_BYTES}")
    try:
        return ctypes.string_at(address, length).decode()
    except UnicodeDecodeError as error:
        raise Failure(Status.INVALID_ARGUMENT, f"{name} is not valid UTF-8 at byte {error.start}") from None


def read_object(name: str, address: int, optional: bool = False) -> dict[str, Any]:
    if optional and not address:
        return {}
    try:
        value = json.loads(read_text(name, address).removeprefix("\ufeff"), parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise Failure(Status.INVALID_ARGUMENT, f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Failure(Status.INVALID_ARGUMENT, f"{name} must be a JSON object")
    if "self" in value:  # fields become keywords, and a method would take this one for a second receiver
        raise InvalidRequestError(f"{name} has the unknown field 'self'")
    return value


def take(fields: dict[str, Any], name: str) -> Any:
    """Removes a required field."""
    if fields.get(name) is None:
        raise InvalidRequestError(f"the field {name!r} is missing")
    return fields.pop(name)


def take_flag(fields: dict[str, Any], name: str, default: bool = False) -> bool:
    """Removes a field that is true or false."""
    value = fields.pop(name, default)
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false")
    return value


def refuse_rest(fields: dict[str, Any]) -> None:
    if fields:
        raise InvalidRequestError(f"unknown field {min(fields)!r}")


def encode_text(text: str) -> bytes:
    """Always valid UTF-8: a lone surrogate is spelt as its escape, which is also how JSON spells it."""
    return text.encode(errors="backslashreplace")


def encode_json(value: object) -> bytes:
    return encode_text(json.dumps(value, ensure_ascii=False, allow_nan=False, default=str))


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling[:40]} is not a finite number")
    return number
