"""Reads the files that flags name. `-` is standard input."""

import sys
from pathlib import Path
from typing import Any

from ingle import InvalidRequestError
from ingle.wire.decoding import encoding_of, parse_json

STDIN = Path("-")


def read_text(path: Path) -> str:
    """Exactly what the file says, less a byte order mark."""
    data = sys.stdin.buffer.read() if path == STDIN else path.read_bytes()
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(f"{_name(path)} is not UTF-8 text (line {line}); save it as UTF-8") from None


def read_prose(path: Path) -> str:
    """The same text whichever system's line ends the file has."""
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def read_source(path: Path) -> str:
    """A template or a grammar. An empty one is a file that was never saved."""
    if not (text := read_prose(path)).strip():
        raise InvalidRequestError(f"{_name(path)} is empty")
    return text


def read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := parse_json(read_text(path), _name(path)), dict):
        raise InvalidRequestError(f"{_name(path)} must hold a JSON Schema object")
    return schema


def read_list(path: Path, key: str) -> list[Any]:
    """From a JSON array, from an object that holds the array under `key` as a request does, or from JSON Lines."""
    text = read_prose(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and all(line.strip()[0] + line.strip()[-1] == "{}" for _, line in lines):
        return [parse_json(line, f"line {number} of {_name(path)}") for number, line in lines]
    value = parse_json(text, _name(path))
    if isinstance(value, dict):
        value = value.get(key, [value])
    if not isinstance(value, list):
        raise InvalidRequestError(f"{_name(path)} must hold a list of {key}")
    return value


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)
