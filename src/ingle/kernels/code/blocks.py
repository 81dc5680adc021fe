"""Reading one block of a panel into tiles, a matrix row to a lane. All of it is traced."""

from ingle.jit.native import from_half, look_up
from ingle.jit.tiles import as_f32, as_i32, as_u16, from_bits, load, maximum, minimum, store, to_float
from ingle.jit.tracing import Bytes, Function, Tile, traced
from ingle.jit.values import ISA, PANEL, VECTORS
from ingle.kernels.layout import STRIP, Layout

QUADS = STRIP // 4


def _every_byte(value: int) -> int:
    return int.from_bytes(bytes([value]) * 4, signed=True)


class Packed:
    """A block as it is stored."""

    def __init__(self, layout: Layout, block: Bytes) -> None:
        self.layout, self.format, self.block = layout, layout.format, block

    def _word(self, offset: int) -> Tile:
        return load(as_i32(self.block + offset * PANEL), VECTORS)

    def _short(self, offset: int) -> Tile:
        return load(as_u16(self.block + offset * PANEL), VECTORS)

    def _sub(self, start: int, width: int) -> Tile:
        offset, shift = self.layout.sub_offset + start // 32 * 4, start % 32
        bits = self._word(offset) >> shift
        if shift + width > 32:
            bits |= self._word(offset + 4) << (32 - shift)
        return bits & (2**width - 1)

    def codes(self, quad: int) -> Tile:
        """Four columns' codes, a byte each, as the dot instruction takes them."""
        strip, quad = divmod(quad, QUADS)
        offset, position = self.layout.code_offset + 4 * strip * self.layout.bits, self.format.code_shift
        codes: Tile = 0
        for width in self.layout.planes:
            cell, shift = divmod(quad * width, 8)
            word = self._word(offset + 4 * cell)
            word = word >> (shift - position) if shift >= position else word << (position - shift)
            codes = word & _every_byte((2**width - 1) << position) | codes
            offset, position = offset + 4 * width, position + width
        lowered = 128 * self.layout.signed_on(ISA)
        if self.format.table:
            return look_up([code ^ lowered for code in self.format.table], codes)
        return codes ^ _every_byte(lowered)

    def scale(self, group: int) -> Tile:
        kind = self.format
        assert kind.scale is not None
        if len(kind.scale) == 8:
            exponent = load(self.block, VECTORS)
            return from_bits(maximum((exponent - 1) << 23, minimum(exponent + 1, 2) << 21))  # two are subnormal
        scale = from_half(self._short(0)) * float(kind.scale_factor)
        if kind.sub_scales is None:
            return scale
        return scale * to_float(self._sub(group * self.layout.sub_bits, kind.sub_scales.shape[1]) - kind.sub_zero)

    def bias(self, group: int) -> Tile:
        kind = self.format
        bias = from_half(self._short(2)) * kind.bias_sign
        if kind.sub_biases is None:
            return bias
        width = kind.sub_biases.shape[1]
        return bias * to_float(self._sub((group + 1) * self.layout.sub_bits - width, width))

    def floats(self, column: int) -> Tile:
        """For a format that is not quantized."""
        if self.layout.bits == 32:
            return from_bits(self._word(4 * column))
        short = self._short(2 * column)
        return from_bits(short << 16) if self.format.brain_float else from_half(short)


class Widened:
    """One strip with whole bytes for codes and float32 for scales: unpacked once, for many rows of input to use."""

    def __init__(self, layout: Layout, place: Bytes) -> None:
        self.layout, self.format, self.place = layout, layout.format, place
        self.groups = STRIP // layout.format.group
        self.size = 4 * PANEL * (QUADS + self.groups * (1 if self.format.bias is None else 2))

    def fill(self, source: Packed, strip: int) -> None:
        for quad in range(QUADS):
            store(as_i32(self.place) + quad * PANEL, source.codes(strip * QUADS + quad))
        for group in range(self.groups):
            store(self._floats(group), source.scale(strip * self.groups + group))
            if self.format.bias is not None:
                store(self._floats(self.groups + group), source.bias(strip * self.groups + group))

    def _floats(self, index: int) -> Tile:
        return as_f32(self.place) + (QUADS + index) * PANEL

    def codes(self, quad: int) -> Tile:
        return load(as_i32(self.place) + quad * PANEL, VECTORS)

    def scale(self, group: int) -> Tile:
        return load(self._floats(group), VECTORS)

    def bias(self, group: int) -> Tile:
        return load(self._floats(self.groups + group), VECTORS)

    def weight(self, lane: int, column: int) -> Tile:
        """One weight, as a scalar."""
        group = column // self.format.group
        code = self.place[4 * lane + (column // 4 * 4 * PANEL + column % 4)] ^ 128 * self.layout.signed_on(ISA)
        weight = self._floats(group)[lane] * to_float(code - self.format.zero)
        return weight if self.format.bias is None else weight + self._floats(self.groups + group)[lane]


def widener(layout: Layout) -> Function:
    @traced
    def widen(place: Bytes, block: Bytes) -> None:
        for strip in range(layout.format.block // STRIP):
            Widened(layout, place + strip * Widened(layout, None).size).fill(Packed(layout, block), strip)

    return widen
