"""The instruction sets that kernels are compiled for, and which one this CPU gets."""

import os
from dataclasses import dataclass

from ingle.base.errors import InvalidRequestError, UnsupportedModelError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machine: str | None  # the first part of LLVM's target triple; None for any
    features: tuple[str, ...]  # LLVM's names
    lanes: int  # 32-bit lanes in a register
    vectors: int  # registers across one tile
    tile_rows: int  # the tallest tile of accumulators that leaves registers for its operands
    quantized_rows: int  # the same where each accumulator has an integer twin
    unsigned_dot: bool = False  # multiplies full unsigned bytes by signed ones without saturating
    look_ahead: int = 8192  # how many bytes before its use a stream of weights is fetched

    @property
    def panel(self) -> int:
        """Lanes across one tile, and so the rows of a matrix that are stored side by side."""
        return self.lanes * self.vectors


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Fastest first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512vnni", "x86_64", _AVX512, 16, 4, 6, 3, unsigned_dot=True),
        InstructionSet("avxvnni", "x86_64", (*_AVX2, "avxvnni"), 8, 2, 6, 3, unsigned_dot=True),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 2, 6, 3, look_ahead=1280),  # any further reads slower on Zen 2
        InstructionSet("neon", "aarch64", ("dotprod",), 4, 4, 6, 3),
        InstructionSet("generic", None, (), 4, 2, 4, 2),
    )
}


def supported() -> list[InstructionSet]:
    """What this CPU runs, fastest first."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if triple.startswith("arm64-apple"):  # LLVM does not list features there, and every such CPU has this one
        present = {"dotprod"}
    else:
        present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    return [isa for isa in INSTRUCTION_SETS.values() if present.issuperset(isa.features)]


def selected() -> InstructionSet:
    """The set that `INGLE_ISA` names, or else the fastest."""
    name = os.environ.get("INGLE_ISA")
    usable = supported()
    if not name:
        return usable[0]
    if name not in INSTRUCTION_SETS:
        raise InvalidRequestError(f"INGLE_ISA is {name!r}, which is not one of {', '.join(INSTRUCTION_SETS)}")
    if INSTRUCTION_SETS[name] not in usable:
        raise UnsupportedModelError(f"INGLE_ISA is {name}, but this CPU runs only {', '.join(i.name for i in usable)}")
    return INSTRUCTION_SETS[name]
