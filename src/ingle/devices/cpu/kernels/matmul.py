"""Rows of input times a packed matrix, for every format.

A few rows unpack the weights in registers, and are bound by memory. Many rows widen each chunk of a panel once, into
the first-level cache, and are bound by the dot instruction. Both add the same terms in the same order.
"""

from ingle.devices.cpu.jit.native import dot_bytes, dot_bytes_in_halves, fma, scale_integers
from ingle.devices.cpu.jit.tiles import ROUNDER_BITS, address_of, as_f32, as_i32, full, load, prefetch, spread, store
from ingle.devices.cpu.jit.tracing import F32, I64, Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import ISA, PANEL, VECTORS
from ingle.devices.cpu.kernels.blocks import QUADS, Packed, Widened, widener
from ingle.devices.cpu.kernels.loops import in_tiles
from ingle.devices.cpu.layout import (
    CHUNK,
    INPUT_ROUNDER,
    INPUT_SCALE,
    INPUT_TERMS,
    QUANTIZED_STRIP_BYTES,
    ROW_BLOCK,
    STRIP,
    Layout,
    layout_of,
)
from ingle.devices.cpu.records import (
    BATCH_HEADER,
    BATCH_ROWS,
    BATCH_SEGMENTS,
    SEGMENT_FIELDS,
    SEGMENT_MATRIX,
    SEGMENT_ROWS,
    SEGMENT_START,
)


def _add_strip(total: Tile, weights: Packed | Widened, x: Bytes, ahead: Bytes = None, lines: int = 0) -> Tile:
    """Along the way, fetches `lines` cache lines from `ahead`: all at once they would stall the arithmetic."""
    kind, quads = weights.format, weights.format.group // 4

    def inputs(place: Tile) -> Tile:
        return spread(place, len(total.cells), weights.layout.input_row_bytes // 4)

    def step(quad: int) -> tuple[Tile, Tile]:
        for line in range(lines * quad // QUADS, lines * (quad + 1) // QUADS):
            prefetch(ahead + 64 * line)
        return weights.codes(quad), inputs(as_i32(x) + quad)

    for group in range(QUADS // quads):
        term = x + INPUT_TERMS + 4 * group
        steps = map(step, range(group * quads, (group + 1) * quads))
        if weights.layout.in_halves_on(ISA):
            dots = dot_bytes_in_halves(full(ROUNDER_BITS), inputs(as_i32(term)), steps)
        else:
            dots = dot_bytes(inputs(as_i32(term)) if kind.bias is None else full(ROUNDER_BITS), steps, quads, kind.top)
        dots = scale_integers(dots, inputs(as_f32(x + INPUT_SCALE)), inputs(as_f32(x + INPUT_ROUNDER)))
        total = fma(dots, weights.scale(group), total)
        if kind.bias is not None:
            total = fma(inputs(as_f32(term)), weights.bias(group), total)
    return total


def _packed_tile(layout: Layout, rows: int) -> Function:
    kind, block_bytes, row_bytes = layout.format, layout.size * PANEL, layout.input_row_bytes
    strips = kind.block // STRIP if kind.quantized else kind.block  # of floats, a strip is one column
    input_bytes = row_bytes * kind.block // CHUNK

    @traced
    def add_strip(total: Tile, block: Bytes, strip: int, x: Bytes) -> Tile:
        packed, ahead = Packed(layout, block, strip), block + strip * (block_bytes // strips) + ISA.look_ahead
        if kind.quantized:
            return _add_strip(total, packed, x + strip * QUANTIZED_STRIP_BYTES, ahead, -(-block_bytes // strips // 64))
        prefetch(ahead, block_bytes // strips)
        return fma(packed.floats(), spread(as_f32(x) + strip, rows, CHUNK), total)

    @compiled
    def tile(row: int, weights: Bytes, blocks: int, x: Bytes, sums: F32) -> None:
        total = load(sums + row * PANEL, VECTORS, rows, PANEL)
        for block in range(blocks):
            inputs = x + (row * row_bytes + block * input_bytes)
            for strip in range(strips):
                total = add_strip(total, weights + block * block_bytes, strip, inputs)
        store(sums + row * PANEL, total, PANEL)

    return tile


def _widened_tile(layout: Layout, rows: int) -> Function:
    row_bytes, strip_bytes, tallest = layout.input_row_bytes, Widened(layout, None).size, ISA.quantized_rows

    @traced
    def add_strip(total: Tile, strip: Bytes, x: Bytes) -> Tile:
        return _add_strip(total, Widened(layout, strip), x)

    @compiled
    def tile(row: int, widened: Bytes, strips: int, x: Bytes, sums: F32, following: Bytes, lines: int) -> None:
        """The tiles fetch the `following` chunk between them, at an even pace of `lines` for each strip."""
        total, ahead = load(sums + row * PANEL, VECTORS, rows, PANEL), following + row // tallest * strips * lines * 64
        for strip in range(strips):
            for _ in range(lines):
                prefetch(ahead)
                ahead += 64
            inputs = x + (row * row_bytes + strip * QUANTIZED_STRIP_BYTES)
            total = add_strip(total, widened + strip * strip_bytes, inputs)
        store(sums + row * PANEL, total, PANEL)

    return tile


def _chunk_product(layout: Layout) -> Function:
    """sums[rows, PANEL] += x[rows, a chunk] @ weights[PANEL, a chunk].T"""
    heights = (4, 3, 2, 1) if layout.format.quantized else sorted({ISA.tile_rows, 4, 2, 1}, reverse=True)
    packed = in_tiles(heights, lambda rows: _packed_tile(layout, rows))

    @compiled
    def directly(weights: Bytes, blocks: int, x: Bytes, rows: int, sums: F32, spare: Bytes) -> None:
        packed(0, rows, (weights, blocks, x, sums))

    if not layout.format.quantized:
        return directly

    tallest, block_bytes = ISA.quantized_rows, layout.size * PANEL
    widen, strips, strip_bytes = widener(layout), layout.format.block // STRIP, Widened(layout, None).size
    widened = in_tiles(range(tallest, 0, -1), lambda rows: _widened_tile(layout, rows))
    many = 6 if len(layout.planes) > 1 else 12  # the rows for which widening pays

    @compiled
    def product(weights: Bytes, blocks: int, x: Bytes, rows: int, sums: F32, spare: Bytes) -> None:
        if rows < many:
            directly(weights, blocks, x, rows, sums, spare)
            return
        for block in range(blocks):
            widen(spare + block * strips * strip_bytes, weights + block * block_bytes)
        lines = block_bytes // (64 * strips * ((rows + tallest - 1) // tallest)) + 1
        widened(0, rows, (spare, blocks * strips, x, sums, weights + blocks * block_bytes, lines))

    return product


@traced
def _add_to(total: Tile, place: F32) -> Tile:
    return total + load(place, VECTORS)


def matmul(format_name: str) -> Function:
    """Sets `out` to x @ weights.T + an optional bias, or adds that to it. A unit is one panel for one segment."""
    layout = layout_of(format_name)
    product, block_bytes, row_bytes = _chunk_product(layout), layout.size * PANEL, layout.input_row_bytes
    chunk_blocks = CHUNK // layout.format.block

    def kernel(
        first: int, last: int, scratch: Bytes, weights: Bytes, panels: int, blocks: int, x: Bytes, batch: I64,
        bias: F32, accumulate: int, out: F32, out_stride: int,
    ) -> None:  # fmt: skip
        sums, spare = as_f32(scratch), scratch + 4 * ROW_BLOCK * PANEL
        # Blocks of equal height, since a short one would pay for a whole pass over the weights.
        passes = (batch[BATCH_ROWS] + ROW_BLOCK - 1) // ROW_BLOCK
        height = ROW_BLOCK if batch[BATCH_SEGMENTS] > 1 else (batch[BATCH_ROWS] + 12 * passes - 1) // (12 * passes) * 12
        done = 0
        while done < batch[BATCH_ROWS]:  # `range` would raise for a step of 0, and a kernel cannot raise
            for unit in range(first, last):
                segment = batch + (BATCH_HEADER + unit // panels * SEGMENT_FIELDS)
                start, rows = segment[SEGMENT_START] + done, min(height, segment[SEGMENT_ROWS] - done)
                if rows <= 0:
                    continue
                panel = segment[SEGMENT_MATRIX] * panels + unit % panels
                initial = load(bias + panel * PANEL, VECTORS) if address_of(bias) else full(0.0, 1, VECTORS)
                for row in range(rows):
                    store(sums + row * PANEL, initial)
                inputs = x + start * row_bytes
                for block in range(0, blocks, chunk_blocks):
                    chunk = weights + (panel * blocks + block) * block_bytes
                    product(chunk, min(chunk_blocks, blocks - block), inputs, rows, sums, spare)
                    inputs += batch[BATCH_ROWS] * row_bytes
                for row in range(rows):
                    total, offset = (
                        load(sums + row * PANEL, VECTORS),
                        (start + row) * out_stride + unit % panels * PANEL,
                    )
                    store(out + offset, _add_to(total, out + offset) if accumulate else total)
            done += height

    return kernel
