"""The thread pool's loop: take a share of the open operation, do it, and open the next if it was the last.

This is guided self-scheduling from one atomic counter. The barrier between two operations counts finished units of
work, not threads.

Units of work are numbered across all operations and all runs, and the numbers only grow. A thread keeps nothing
between shares, so one that is late or asleep holds nobody up.
"""

import os
from typing import Any

from llvmlite import ir

from ingle.devices.cpu.jit.native import pause
from ingle.devices.cpu.jit.tiles import address_of, as_i64
from ingle.devices.cpu.jit.tracing import I64, Bytes, Function, compiled, traced
from ingle.devices.cpu.jit.values import INT8, INT32, INT64, Value, builder, call, index_of
from ingle.devices.cpu.program import COUNT, FUNCTION, HEADER, LENGTH, UNITS
from ingle.devices.cpu.thread_pool import BASE, DONE, LIMIT, NEXT, OPEN, RUNNING, STOP

SPINS = 2000  # about 50 microseconds, after which a waiting thread offers its core to others
PATIENCE = SPINS + 4000  # a millisecond or two, which covers the Python between two steps


@traced
def _atomic_load(place: I64) -> Any:
    return Value([[builder.get().load_atomic(place.to(INT64), "acquire", 8)]])


@traced
def _atomic_store(place: I64, value: int) -> None:
    builder.get().store_atomic(index_of(value), place.to(INT64), "release", 8)


@traced
def _atomic_add(place: I64, value: int) -> Any:
    return Value([[builder.get().atomic_rmw("add", place.to(INT64), index_of(value), "acq_rel")]]) + value


@traced
def _compare_and_swap(place: I64, old: int, new: int) -> Any:
    b = builder.get()
    outcome = b.cmpxchg(place.to(INT64), index_of(old), index_of(new), "acq_rel", "acquire")
    return Value([[b.extract_value(outcome, 1)]])


@traced
def _yield_core() -> None:
    call("SwitchToThread" if os.name == "nt" else "sched_yield", INT32)


@traced
def _perform(operation: I64, first: int, last: int, scratch: Bytes) -> None:
    b = builder.get()
    arguments = [(operation + HEADER).to(INT64), index_of(first), index_of(last), scratch.to(INT8)]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(operation[FUNCTION].only, signature.as_pointer()), arguments)


@compiled
def _open(control: I64, operation: I64, scratch: Bytes) -> None:
    """Only called while no operation is open. Does those of one unit here and now."""
    while operation[FUNCTION]:
        if control[STOP] and _atomic_load(as_i64(control[STOP])):
            break
        units = operation[UNITS] * as_i64(operation[COUNT])[0]
        if units > 1:
            control[OPEN], control[BASE] = address_of(operation), control[LIMIT]
            _atomic_store(control + LIMIT, control[LIMIT] + units)
            return
        if units:
            _perform(operation, 0, 1, scratch)
        operation += operation[LENGTH]
    _atomic_store(control + RUNNING, 0)


def worker_loop() -> Function:
    def kernel(program: int, threads: int, scratch: Bytes, control: I64) -> None:
        """With a program's address, runs it to its end. With 0, helps until there has been no work for a while."""
        if program:
            _atomic_store(control + RUNNING, 1)
            _open(control, as_i64(program), scratch)
        idle = 0
        while _atomic_load(control + RUNNING) or (not program and idle < PATIENCE):
            first = _atomic_load(control + NEXT)
            limit = _atomic_load(control + LIMIT)
            if first >= limit:
                idle += 1
                if idle < SPINS:
                    pause()
                else:
                    _yield_core()
                continue
            idle = 0
            # Long shares first, for unbroken reads, and short ones last, so that all threads end together.
            share = max(1, (limit - first) // (threads + threads // 2))
            if _compare_and_swap(control + NEXT, first, first + share):
                # The operation cannot end without this share, so OPEN and BASE stand still.
                operation, start = as_i64(control[OPEN]), first - control[BASE]
                _perform(operation, start, start + share, scratch)
                if _atomic_add(control + DONE, share) == limit:
                    _open(control, operation + operation[LENGTH], scratch)

    return kernel
