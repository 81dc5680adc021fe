"""How weights and their inputs lie in memory for the matrix kernel.

A matrix is stored in panels of adjacent rows, one row to a lane, and a panel is a run of blocks. A block is a list of
cells of 1, 2 or 4 bytes, each stored for all lanes side by side. Packing only moves bits, so it loses nothing and
takes the file's own size. The cells of a quantized block are, in order:

- the scale, and the bias if there is one;
- the sub-scales, each followed by its sub-bias, as one stream of bits;
- for each strip of 32 columns, the codes in planes of 8, 4, 2 or 1 bits. A cell's four bytes belong to four adjacent
  columns (a quad), which is what a dot instruction takes, and higher bits of the same bytes hold the later quads.

Inputs are stored as [chunk of 256 columns][row][strip]. A quantized strip is 32 int8, their scale, -ROUNDER times the
scale, and a term for each group: the scaled sum where the weights have a bias, and else the integer that the group's
dot product starts from, which takes off the weights' zero (or two 16-bit ones: see `Layout.in_halves_on`).
"""

from collections import defaultdict
from functools import cache

import numpy as np

from ingle.devices.cpu.jit.isa import InstructionSet
from ingle.devices.fields import Bits, join
from ingle.devices.formats import formats

STRIP, CHUNK = 32, 256
INPUT_SCALE, INPUT_ROUNDER, INPUT_TERMS, QUANTIZED_STRIP_BYTES = 32, 36, 40, 48
ROW_BLOCK = 132  # the most rows of input that meet each panel in turn; a multiple of every tile's height


class Layout:
    """Offsets and sizes are in bytes for one lane."""

    def __init__(self, name: str) -> None:
        self.format = kind = formats()[name]
        self.cells: list[Bits] = [bits for bits in (kind.scale, kind.bias) if bits is not None]
        self.sub_offset = self.size
        if kind.sub_scales is not None:
            subs = kind.sub_scales if kind.sub_biases is None else join(kind.sub_scales, kind.sub_biases)
            self.sub_bits: int = subs.shape[1]
            self.cells += list(np.resize(subs, (-(-subs.size // 32), 32)))
        self.code_offset = self.size
        self.bits: int = kind.codes.shape[1]
        self.planes = [width for width in (8, 4, 2, 1) if self.bits & width]
        if not kind.quantized:
            self.cells += list(kind.codes)
            return
        for strip in kind.codes.reshape(-1, STRIP, self.bits):
            for plane in np.split(strip, np.cumsum(self.planes[:-1], dtype=int), axis=1):
                width = plane.shape[1]
                self.cells += list(plane.reshape(width, 8 // width, 4, width).swapaxes(1, 2).reshape(width, 32))

    @property
    def size(self) -> int:
        return sum(len(cell) for cell in self.cells) // 8

    @property
    def input_row_bytes(self) -> int:
        """Of one row in one chunk."""
        return CHUNK // STRIP * QUANTIZED_STRIP_BYTES if self.format.quantized else 4 * CHUNK

    def signed_on(self, isa: InstructionSet) -> bool:
        """Whether codes are lowered by 128 before they are multiplied."""
        return self.format.top > 127 and not isa.unsigned_dot

    def zero_on(self, isa: InstructionSet) -> int:
        return self.format.zero - 128 * self.signed_on(isa)

    def in_halves_on(self, isa: InstructionSet) -> bool:
        """Whether a group's products are summed in two 16-bit halves, which hold them only once the zero is off."""
        kind = self.format
        room = 2**15 // (kind.group // 2 * 127)
        return isa.name == "avx2" and kind.bias is None and max(kind.zero, kind.top - kind.zero) <= room < kind.top

    def moves(self) -> list[int]:
        """The packer's recipe. For each cell: its bytes, the bits to invert and how many moves; and then each move.

        A move is (which 32-bit word of the file's block, how far to rotate it left, which bits to keep).
        """
        recipe = []
        for cell in self.cells:
            masks: defaultdict[tuple[int, int], int] = defaultdict(int)
            inverted = 0
            for target, bit in enumerate(cell.tolist()):
                source = max(bit, ~bit)
                masks[source // 32, (target - source) % 32] |= 1 << target
                inverted |= (bit < 0) << target
            recipe += [len(cell) // 8, inverted, len(masks)]
            recipe += [number for move, mask in masks.items() for number in (*move, mask)]
        return recipe


layout_of = cache(Layout)
