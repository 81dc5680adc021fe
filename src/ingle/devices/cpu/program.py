"""A list of operations, laid out so that threads can run all of it in one native call."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ingle.devices.cpu.jit.library import Kernel, Loaded
from ingle.devices.cpu.memory import Memory, Place

# An operation is these int64 fields and then its arguments. A FUNCTION of 0 ends the list.
FUNCTION, UNITS, COUNT, LENGTH, HEADER = range(5)

type Argument = int | float | Place | None


class Operation(NamedTuple):
    """Has `units` times the int64 at `repeats` units of work, which may run in any order, on any threads.

    That number is read when the operation starts, so an earlier one may write it. None stands for 1.
    """

    kernel: Kernel
    units: int
    repeats: Place | None
    arguments: Mapping[str, Argument]


class Program:
    def __init__(self, operations: Sequence[Operation], code: Mapping[Kernel, Loaded], memory: Memory) -> None:
        def encode(argument: Argument) -> int:
            if isinstance(argument, Place):
                return memory.address(argument)
            if isinstance(argument, float):
                return int.from_bytes(struct.pack("<f", np.float32(argument)), "little")
            return argument or 0

        self._keep = code, memory  # the table points into them
        self._one = np.ones(1, np.int64)
        table = []
        for kernel, units, repeats, arguments in operations:
            loaded = code[kernel]
            assert arguments.keys() == set(loaded.parameters), (kernel, arguments.keys() ^ set(loaded.parameters))
            table += [loaded.address, units, encode(repeats) or self._one.ctypes.data, HEADER + len(arguments)]
            table += [encode(arguments[name]) for name in loaded.parameters]
        self._table = np.array([*table, 0], np.int64)
        self.address: int = self._table.ctypes.data
