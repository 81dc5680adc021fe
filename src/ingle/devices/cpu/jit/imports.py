"""Checks what a kernel's object code needs from the process that loads it.

If the loader misses one symbol, it leaves all the object's imports null and reports nothing. So a kernel may import
only what every process has.
"""

import struct
from collections.abc import Iterable

ALLOWED = frozenset({"memcpy", "memmove", "memset", "sched_yield", "SwitchToThread", "clock_gettime"})

_ELF_HEADER = struct.Struct("<40xQ12xH")  # where the section headers are, and how many
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, linked section
_SYMBOL = struct.Struct("<I2xH16x")  # name, section
_SYMBOL_TABLE = 2


def check_imports(declared: Iterable[str], code: bytes) -> None:
    """`declared` are the module's external names. An ELF object also shows the calls that code generation added."""
    names = {name for name in declared if not name.startswith("llvm.")} | elf_imports(code)
    if unexpected := sorted(names - ALLOWED):
        raise ImportError(
            f"the kernel imports {', '.join(unexpected)}, which a process may lack. Numba's and Python's own symbols "
            "come from code that can raise, such as a range whose step may be 0"
        )


def elf_imports(code: bytes) -> set[str]:
    if not code.startswith(b"\x7fELF"):
        return set()
    start, count = _ELF_HEADER.unpack_from(code)
    sections = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    _, offset, size, link = next(section for section in sections if section[0] == _SYMBOL_TABLE)
    strings = code[sections[link][1] :]
    symbols = _SYMBOL.iter_unpack(code[offset : offset + size])
    return {strings[name : strings.index(0, name)].decode() for name, section in symbols if name and not section}
