"""A GGUF file's keys and values, with getters that check what a stranger's file claims."""

import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import ModelFileError


class _Default(Enum):
    REQUIRED = "required"


REQUIRED: Final = _Default.REQUIRED
type Required = Literal[_Default.REQUIRED]


class Metadata(Mapping[str, Any]):
    """Values are `int`, `float`, `bool`, `str`, NumPy arrays and lists of `str`.

    Lists are held as bytes and decoded when asked for: a vocabulary's entries need not be valid UTF-8.
    """

    def __init__(self, values: Mapping[str, Any], owner: str = "the model file") -> None:
        self._values = values
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return self.strings(key) if isinstance(value, list) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer[T](self, key: str, default: T | Required = REQUIRED) -> int | T:
        value: int | T = self._checked(key, default, "an integer", int)
        return value

    def number[T](self, key: str, default: T | Required = REQUIRED) -> float | T:
        value: float | T = self._checked(key, default, "a number", float, int)
        if key not in self:
            return value
        if not abs(self._values[key]) <= sys.float_info.max:
            raise ModelFileError(f"{self._owner}'s key {key!r} must be a finite number, not {value}")
        return float(self._values[key])

    def string[T](self, key: str, default: T | Required = REQUIRED) -> str | T:
        value: str | T = self._checked(key, default, "a string", str)
        return value

    def flag[T](self, key: str, default: T | Required = REQUIRED) -> bool | T:
        value: bool | T = self._checked(key, default, "true or false", bool)
        return value

    def byte_strings(self, key: str) -> list[bytes]:
        value: list[bytes] = self._checked(key, REQUIRED, "a list of strings", list)
        return value

    def strings(self, key: str) -> list[str]:
        return [item.decode(errors="replace") for item in self.byte_strings(key)]

    def array(self, key: str) -> NDArray[Any]:
        value: NDArray[Any] = self._checked(key, REQUIRED, "an array of numbers", np.ndarray)
        return value

    def _checked(self, key: str, default: object, expected: str, *kinds: type) -> Any:
        if key not in self._values:
            if default is REQUIRED:
                raise ModelFileError(f"{self._owner} lacks the key {key!r}")
            return default
        value = self._values[key]
        if type(value) not in kinds:
            raise ModelFileError(f"{self._owner}'s key {key!r} must be {expected}, not {type(value).__name__}")
        return value
