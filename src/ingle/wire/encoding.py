"""A response as JSON text."""

import json
from collections.abc import Iterator

from ingle.wire.base import Json

_ITEMS_PER_PIECE = 4096  # of numbers; an object is a piece of its own


def dumps(value: object) -> str:
    """ASCII, so that no character of a reply can pass for a line end or reach a terminal as a control code."""
    return json.dumps(value, separators=(",", ":"))


def dumps_in_pieces(document: Json) -> Iterator[str]:
    """`dumps` holds the GIL until it is done, so a document's lists, which hold its bulk, are written in parts."""
    yield "{"
    for place, (name, value) in enumerate(document.items()):
        yield ("," if place else "") + dumps(name) + ":"
        if isinstance(value, list) and value:
            step = 1 if isinstance(value[0], dict) else _ITEMS_PER_PIECE
            for start in range(0, len(value), step):
                yield ("," if start else "[") + dumps(value[start : start + step])[1:-1]
            yield "]"
        else:
            yield dumps(value)
    yield "}"
