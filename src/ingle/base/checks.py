"""Checks of single values that callers pass in. Each returns the value in its plain form or names what is wrong."""

import difflib
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from ingle.base.errors import InvalidRequestError


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InvalidRequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounded = high < 2**63 - 1 or (isinstance(value, int) and value > high)
        refuse(name, f"an integer from {low} to {high}" if bounded else f"an integer of at least {low}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not (value >= low and value <= high):  # type: ignore[operator]
        refuse(name, f"a number from {low:g} to {high:g}" if math.isfinite(low) else f"a number up to {high:g}", value)
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    return value


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | PathLike) or "\0" in str(value):
        refuse(name, "a path", value)
    return Path(value)


def mapping(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(name, "a mapping", value)
    return dict(value)


def items(name: str, value: object, limit: int | None = None) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    listed = tuple(value)
    if limit is not None and len(listed) > limit:
        raise InvalidRequestError(f"{name} has {len(listed)} entries; the limit is {limit}")
    return listed


def known_names(kind: str, names: Iterable[object], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(str(name)[:100], known, n=1)
            hint = (
                f"; did you mean {similar[0]!r}?" if similar else f"; the known ones are: {', '.join(known) or 'none'}"
            )
            raise InvalidRequestError(f"unknown {kind} {reprlib.repr(name)}{hint}")
