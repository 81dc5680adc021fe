"""Callers' objects as bounded, private copies of JSON data."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ingle.base.errors import InvalidRequestError

MAX_NESTING = 100
MAX_VALUES = 2_000_000

type Json = dict[str, Any]


def plain_copy(what: str, value: object, convert: Callable[[str], str] = str.__str__) -> Any:
    """A deep copy made of dicts, lists and scalars, with `convert` applied to every string, keys included."""
    count = 0

    def copy(value: object, depth: int) -> Any:
        nonlocal count
        count += 1
        if isinstance(value, str):
            return convert(value)
        if value is None or isinstance(value, int | float):
            return value
        if depth > MAX_NESTING:
            raise InvalidRequestError(f"{what}: nested more than {MAX_NESTING} levels deep")
        if count > MAX_VALUES:
            raise InvalidRequestError(f"{what}: more than {MAX_VALUES} values")
        if isinstance(value, dict | Mapping):
            return {convert(str(key)): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if not isinstance(value, type) and hasattr(value, "model_dump"):  # such as the OpenAI client's messages
            return copy(value.model_dump(mode="json", by_alias=True, exclude_none=True), depth + 1)
        raise InvalidRequestError(f"{what}: a {type(value).__name__} is not JSON data")

    return copy(value, 0)


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
