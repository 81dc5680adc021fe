"""Prefill and decode for each tensor type beside native llama.cpp, on four random layers of a 1.7B model's widths."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from benchmarks.speed import compare
from ingle.devices.formats import formats
from ingle.gguf.types import BY_NAME
from tests.kernels.test_matmul import dequantize
from tests.models.random_files import Sizes, sketch_of

SIZES = Sizes(vocabulary=16384, context=4096, width=2048, hidden=6144, heads=16, key_heads=8, head_size=128)


def write(path, name):
    """From random bytes, keeping the blocks whose values are of a weight's size."""
    kind = BY_NAME[name]
    blocks = np.random.default_rng(0).integers(0, 256, (2**23 // kind.block_size, kind.block_bytes), np.uint8)
    if name == "NVFP4":  # its four scales would seldom all be small
        blocks[:, :4] %= 8
    largest = np.abs(dequantize(name, blocks)).max(axis=1)
    blocks = blocks[(largest > 0.02) & (largest < 0.2)]

    def fill(_, shape, gain):
        return np.resize(blocks, (*shape[:-1], kind.size_of(shape[-1]))), GGMLQuantizationType[name]

    return sketch_of("qwen3", SIZES).write(path, fill)


def main():
    writable = [name for name in formats() if name in GGMLQuantizationType.__members__]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("names", nargs="*", default=writable, help=f"any of {', '.join(writable)}")
    args = parser.parse_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            for row in compare(write(Path(folder, f"{name}.gguf"), name), args.peer, args.threads, rounds=args.rounds):
                print(row, flush=True)


if __name__ == "__main__":
    main()
