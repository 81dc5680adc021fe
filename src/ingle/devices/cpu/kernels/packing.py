"""Moving weights from the file's rows into panels, and single rows back out."""

from ingle.devices.cpu.jit.tiles import as_f32, as_i32, as_u16, full, gather, load, store
from ingle.devices.cpu.jit.tracing import F32, I32, I64, Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import PANEL, VECTORS
from ingle.devices.cpu.kernels.blocks import Packed, Widened, widener
from ingle.devices.cpu.layout import STRIP, Layout, layout_of


@traced
def _transpose_word(words: I32, source: Bytes, row_bytes: int) -> None:
    store(words, gather(as_i32(source), row_bytes, VECTORS))


@traced
def _move(cell: Tile, words: I32, move: I32) -> Tile:
    word, turn = load(words + move[0] * PANEL, VECTORS), move[1]
    return cell ^ (word << turn | word >> (32 - turn & 31)) & move[2]


@traced
def _inverted_bits(recipe: I32) -> Tile:
    return full(0, 1, VECTORS) + recipe[1]


def pack() -> Function:
    """One kernel for every format: `Layout.moves` says what to do. A unit is a panel."""

    def kernel(
        first: int, last: int, scratch: Bytes, source: Bytes, out: Bytes, blocks: int, block_bytes: int,
        packed_bytes: int, moves: I32, cells: int,
    ) -> None:  # fmt: skip
        words, row_bytes = as_i32(scratch), blocks * block_bytes
        target = out + first * blocks * packed_bytes * PANEL
        for panel in range(first, last):
            for block in range(blocks):
                start = source + panel * PANEL * row_bytes + block * block_bytes
                for offset in range(0, block_bytes, 4):
                    _transpose_word(words + offset // 4 * PANEL, start + offset, row_bytes)
                recipe = moves
                for _ in range(cells):
                    width, cell, count = recipe[0], _inverted_bits(recipe), recipe[2]
                    for move in range(1, count + 1):
                        cell = _move(cell, words, recipe + 3 * move)
                    if width == 4:
                        store(as_i32(target), cell)
                    elif width == 2:
                        store(as_u16(target), cell)
                    else:
                        store(target, cell)
                    target += width * PANEL
                    recipe += 3 * (count + 1)

    return kernel


def look_up_rows(format_name: str) -> Function:
    """out[r] = scale * matrix[indices[r]]. A unit is a row."""
    layout = layout_of(format_name)
    columns, block_bytes = layout.format.block, layout.size * PANEL
    unpack = _unpack_quantized(layout) if layout.format.quantized else _unpack_floats(layout)

    def kernel(
        first: int, last: int, scratch: Bytes, weights: Bytes, blocks: int, indices: I64, scale: float, out: F32,
        out_stride: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            panel, lane = weights + indices[row] // PANEL * blocks * block_bytes, indices[row] % PANEL
            values = out + row * out_stride
            for block in range(blocks):
                unpack(values + block * columns, panel + block * block_bytes, lane, scratch)
            for column in range(blocks * columns):
                values[column] *= scale

    return kernel


def _unpack_floats(layout: Layout) -> Function:
    @traced
    def unpack(out: F32, block: Bytes, lane: int, scratch: Bytes) -> None:
        for column in range(layout.format.block):
            store(as_f32(scratch), Packed(layout, block, column).floats())
            out[column] = as_f32(scratch)[lane]

    return unpack


def _unpack_quantized(layout: Layout) -> Function:
    widen, strips, strip_bytes = widener(layout), layout.format.block // STRIP, Widened(layout, None).size

    @traced
    def unpack_strip(out: F32, strip: Bytes, lane: int) -> None:
        for column in range(STRIP):
            out[column] = Widened(layout, strip).weight(lane, column)

    @compiled
    def unpack(out: F32, block: Bytes, lane: int, scratch: Bytes) -> None:
        widen(scratch, block)
        for strip in range(strips):
            unpack_strip(out + strip * STRIP, scratch + strip * strip_bytes, lane)

    return unpack
