"""Bytes from a client or a user's file, as text and as JSON."""

import codecs
from typing import Any

import pydantic_core

from ingle import InvalidRequestError


def encoding_of(data: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16, as PowerShell's `>` writes. Neither leaves the mark in the text."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def parse_json(text: str | bytes, what: str) -> Any:
    """Stricter than `json.loads`: NaN, lone surrogates and nesting past 200 levels are refused."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None
