"""Where attention's data lies: the KV cache's pages, and a thread's scratch memory.

These functions are plain arithmetic. The kernels compile them, and Python calls them to size and erase memory.

One head's share of a page is a float32 scale for each key, one for each value, the int16 keys, and the int16 values.
Keys and values are stored in strips a panel wide, in which a lane holds two adjacent terms of a sum: keys as
[strip of tokens][pair of dimensions][token], and values as [strip of dimensions][pair of tokens][dimension].
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingle.devices.cpu.records import SPAN, TASK_MAX_TOKENS

PAGE = 64  # tokens
KEY_SCALES, VALUE_SCALES, KEYS = 0, 4 * PAGE, 8 * PAGE  # byte offsets in a head's page
QUERY_BLOCK = 48  # queries whose scores are held at once

type Index = Any  # an integer, or an array of them


def head_bytes(key_size: int, padded_value_size: int) -> int:
    return KEYS + 2 * PAGE * (key_size + padded_value_size)


def key_offset(token: Index, pair: Index, key_size: int, panel: int) -> Index:
    """Of the four bytes that hold a pair of a key's dimensions."""
    return KEYS + token // panel * panel * 2 * key_size + 4 * (pair * panel + token % panel)


def value_offset(token: Index, dimension: Index, key_size: int, panel: int) -> Index:
    """Of the two bytes that hold one dimension of a value."""
    strip = KEYS + 2 * PAGE * (key_size + dimension // panel * panel)
    return strip + 4 * (token // 2 * panel + dimension % panel) + 2 * (token % 2)


def token_of_each_byte(key_size: int, padded_value_size: int, panel: int) -> NDArray[np.int64]:
    """For one head's share of a page."""
    owners, tokens = np.empty(head_bytes(key_size, padded_value_size), np.int64), np.arange(PAGE)[:, None]
    for offsets, size in (
        (KEY_SCALES + 4 * tokens, 4),
        (VALUE_SCALES + 4 * tokens, 4),
        (key_offset(tokens, np.arange(key_size // 2), key_size, panel), 4),
        (value_offset(tokens, np.arange(padded_value_size), key_size, panel), 2),
    ):
        for byte in range(size):
            owners[offsets + byte] = tokens
    return owners


def scratch_offsets(group: int, key_size: int, padded_value_size: int) -> tuple[int, ...]:
    """The byte offsets of the attention kernel's arrays, and lastly their total size."""
    scales = 0  # float32 [keys, values][SPAN]
    statistics = scales + 4 * 2 * SPAN  # of the softmax: float32 [QUERY_BLOCK][4]
    visible = statistics + 4 * QUERY_BLOCK * 4  # int32 [QUERY_BLOCK][first token, last token + 1]
    dots = visible + 4 * QUERY_BLOCK * 2  # int32 [QUERY_BLOCK][SPAN]
    weights = dots + 4 * QUERY_BLOCK * SPAN  # int16 [QUERY_BLOCK][SPAN]
    sums = weights + 2 * QUERY_BLOCK * SPAN  # int32 [QUERY_BLOCK][padded_value_size]
    queries = sums + 4 * QUERY_BLOCK * padded_value_size  # int16 [TASK_MAX_TOKENS * group][key_size]
    query_scales = queries + 2 * TASK_MAX_TOKENS * group * key_size  # float32 [TASK_MAX_TOKENS * group]
    strips = query_scales + 4 * TASK_MAX_TOKENS * group  # the addresses of a span's strips, in the order of reading
    end = strips + 8 * (SPAN + padded_value_size)
    return scales, statistics, visible, dots, weights, sums, queries, query_scales, strips, end
