"""Where a native step's time goes, by kernel: the clock is read between each operation and the next."""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np

from ingle.backends import native
from ingle.backends.protocol import Feed, Settings
from ingle.devices.cpu.jit import library
from ingle.devices.cpu.jit.isa import selected
from ingle.devices.cpu.memory import Memory, Region
from ingle.devices.cpu.program import Operation, Program
from ingle.gguf.reader import ModelFile

STAMP = library.Kernel("benchmarks.profile", "stamp")


def stamp():
    from ingle.devices.cpu.jit.tracing import I64, Bytes, traced
    from ingle.devices.cpu.jit.values import INT32, call

    @traced
    def read_clock(out):
        call("clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), out.address)

    def kernel(first: int, last: int, scratch: Bytes, out: I64):
        read_clock(out)

    return kernel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokens", type=int, nargs="+", help="sizes of step to time")
    parser.add_argument("--depth", type=int, default=32, help="tokens already in the context")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--top", type=int, default=10, help="how many kernels to list")
    args = parser.parse_args()
    with ModelFile(args.model) as file:
        runner = native.load(file, Settings(args.threads, batch_size=max(384, *args.tokens))).activate()
    executor = runner._executor
    operations, sequence = executor.plan.operations_for(()), runner.create({})
    for start in range(0, args.depth, 256):
        runner.step([Feed(sequence, range(min(256, args.depth - start)), 0)])

    stamps = Region()
    start = stamps.reserve(16 * (len(operations) + 1))
    memory, code = Memory(stamps, beside=executor.memory), executor.code | library.load([STAMP], selected())
    stamped = [Operation(STAMP, 1, None, {"out": start})]
    for index, operation in enumerate(operations, 1):
        stamped += [operation, Operation(STAMP, 1, None, {"out": start + 16 * index})]
    program = Program(stamped, code, memory)

    for count in args.tokens:
        runner.step([Feed(sequence, range(count), count if count <= 16 else 1)])  # its tables stay, to be run again
        samples, deadline = [], time.perf_counter() + 1.5
        while len(samples) < 3 or time.perf_counter() < deadline:
            executor.pool.run(program)
            samples.append(np.diff(memory.array(start, np.int64, len(operations) + 1, 2) @ [10**9, 1]) / 1e6)
        spent = Counter()
        for operation, milliseconds in zip(operations, np.median(samples, axis=0), strict=True):
            spent[" ".join(map(str, (operation.kernel.factory, *operation.kernel.settings)))] += milliseconds
        whole = spent.total()
        print(
            f"{args.model.stem}, {count} tokens after {args.depth}: {whole:.2f} ms, {1e3 * count / whole:.1f} a second"
        )
        for name, milliseconds in spent.most_common(args.top):
            print(f"  {milliseconds:9.3f} ms {milliseconds / whole:6.1%}  {name}")
        runner.trim(sequence, runner.reachable(sequence, args.depth))


if __name__ == "__main__":
    main()
