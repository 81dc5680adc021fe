"""Covering any number of rows with tiles of a few fixed heights."""

from collections.abc import Callable, Sequence
from typing import Any

from ingle.devices.cpu.jit.tracing import Function, compiled


def in_tiles(heights: Sequence[int], tile_of: Callable[[int], Function]) -> Function:
    """Makes `sweep(row, end, arguments)`, which calls `tile_of(height)(row, *arguments)`, tallest tiles first.

    It returns the first row that no tile covered.
    """
    height, tile = heights[0], tile_of(heights[0])

    @compiled
    def tallest(row: int, end: int, arguments: Any) -> int:
        while row + height <= end:
            tile(row, *arguments)
            row += height
        return row

    if len(heights) == 1:
        return tallest
    shorter = in_tiles(heights[1:], tile_of)

    @compiled
    def sweep(row: int, end: int, arguments: Any) -> Any:
        return shorter(tallest(row, end, arguments), end, arguments)

    return sweep
