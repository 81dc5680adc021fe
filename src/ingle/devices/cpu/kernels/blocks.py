"""Reading one strip of a panel into tiles, a matrix row to a lane."""

from ingle.devices.cpu.jit.native import from_half, look_up
from ingle.devices.cpu.jit.tiles import as_f32, as_i32, as_u16, from_bits, load, maximum, minimum, store, to_float
from ingle.devices.cpu.jit.tracing import Bytes, Function, Tile, compiled, traced
from ingle.devices.cpu.jit.values import ISA, PANEL, VECTORS
from ingle.devices.cpu.layout import STRIP, Layout

QUADS = STRIP // 4


def _every_byte(value: int) -> int:
    return int.from_bytes(bytes([value]) * 4, signed=True)


class Packed:
    """One strip of a block as it is stored. Quads and groups are counted within the strip."""

    def __init__(self, layout: Layout, block: Bytes, strip: Tile = 0) -> None:
        self.layout, self.format, self.block, self.strip = layout, layout.format, block, strip

    def _word(self, offset: Tile) -> Tile:
        return load(as_i32(self.block + offset * PANEL), VECTORS)

    def _short(self, offset: int) -> Tile:
        return load(as_u16(self.block + offset * PANEL), VECTORS)

    def _sub(self, group: int, start: int, width: int) -> Tile:
        """Some bits of a group's sub-scale and sub-bias."""
        strip_bits = STRIP // self.format.group * self.layout.sub_bits
        start += group * self.layout.sub_bits
        if strip_bits > 32:
            position, start = self.strip * strip_bits + start, 0
        else:  # the strip's fields all come from one read
            position = self.strip * strip_bits
        offset, shift = (position >> 5) * 4 + self.layout.sub_offset, position & 31
        bits = self._word(offset) >> shift
        if 32 % strip_bits:  # they may run on into the next word
            bits |= self._word(offset + 4) << 1 << (shift ^ 31)
        return bits >> start & (2**width - 1)

    def codes(self, quad: int) -> Tile:
        """Four columns' codes, a byte each, as the dot instruction takes them."""
        offset, position = self.strip * (4 * self.layout.bits) + self.layout.code_offset, self.format.code_shift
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
        return scale * to_float(self._sub(group, 0, kind.sub_scales.shape[1]) - kind.sub_zero)

    def bias(self, group: int) -> Tile:
        kind = self.format
        bias = from_half(self._short(2)) * kind.bias_sign
        if kind.sub_biases is None:
            return bias
        width = kind.sub_biases.shape[1]
        return bias * to_float(self._sub(group, self.layout.sub_bits - width, width))

    def floats(self) -> Tile:
        """For a format that is not quantized, whose strips are single columns."""
        if self.layout.bits == 32:
            return from_bits(self._word(4 * self.strip))
        short = self._short(2 * self.strip)
        return from_bits(short << 16) if self.format.brain_float else from_half(short)


class Widened:
    """One strip with whole bytes for codes and float32 for scales: unpacked once, for many rows of input to use."""

    def __init__(self, layout: Layout, place: Bytes) -> None:
        self.layout, self.format, self.place = layout, layout.format, place
        self.groups = STRIP // layout.format.group
        self.size = 4 * PANEL * (QUADS + self.groups * (1 if self.format.bias is None else 2))

    def fill(self, source: Packed) -> None:
        for quad in range(QUADS):
            store(as_i32(self.place) + quad * PANEL, source.codes(quad))
        for group in range(self.groups):
            store(self._floats(group), source.scale(group))
            if self.format.bias is not None:
                store(self._floats(self.groups + group), source.bias(group))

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
    strips, strip_bytes = layout.format.block // STRIP, Widened(layout, None).size

    @traced
    def widen_strip(place: Bytes, block: Bytes, strip: int) -> None:
        Widened(layout, place).fill(Packed(layout, block, strip))

    @compiled
    def widen(place: Bytes, block: Bytes) -> None:
        for strip in range(strips):
            widen_strip(place + strip * strip_bytes, block, strip)

    return widen
