"""Prefill and decode for each family beside native llama.cpp, on random files of published widths and few layers.

Matrices are Q4_K, or Q8_0 where the width does not allow it, and gpt-oss's experts are MXFP4. Their blocks are drawn
at random, which takes seconds where quantizing takes minutes. The vocabulary is cut down along with the depth.
"""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from benchmarks.speed import compare
from tests.models.random_files import Sizes, noise, sketch_of

DISTINCT_BLOCKS = 100_003  # a prime, so that rows and experts differ

_common = partial(Sizes, vocabulary=16384, context=4096, layers=4, heads=32, key_heads=8, head_size=128, window=1024)
_qwen35 = partial(_common, heads=16, head_size=256, state_size=128, state_heads=32, state_key_heads=16)
_gemma = partial(_common, head_size=256, heads=8)
SIZES = {
    "qwen35": _qwen35(width=2560, hidden=9216, key_heads=4),
    "qwen35moe": _qwen35(width=2048, key_heads=2, experts=256, experts_used=8, expert_hidden=512),
    "qwen3moe": _common(width=2048, key_heads=4, experts=128, experts_used=8, expert_hidden=768),
    "gpt-oss": _common(width=2880, heads=64, head_size=64, window=128, experts=32, experts_used=4, expert_hidden=2880),
    "gemma3": _gemma(width=2560, hidden=10240, key_heads=4),
    "gemma4-small": _gemma(width=1536, hidden=6144, key_heads=1, layers=8, window=512, per_layer_width=256),
    "gemma4-experts": _gemma(width=2816, hidden=2112, heads=16, experts=128, experts_used=8, expert_hidden=704),
    "mistral3": _common(width=3072, hidden=9216),
    "phi3": _common(width=3072, hidden=8192, heads=24),
    "smollm3": _common(width=2048, hidden=11008, heads=16, key_heads=4),
    "glm4": _common(width=4096, hidden=13696, key_heads=2, layers=3),
    "granite": _common(width=2048, hidden=8192, head_size=64),
    "lfm2": _common(width=2048, hidden=8192),
}


def _halves(*values):
    return np.array(values, np.float16).view(np.uint8)


def random_matrix(name, shape, gain, experts_type=None):
    spread = gain / shape[-1] ** 0.5
    if "ffn_gate_inp" in name:  # routers are never quantized
        return noise(name, *shape) * np.float32(spread), None
    kind = ("_exps" in name and experts_type) or (Type.Q8_0 if shape[-1] % 256 else Type.Q4_K)
    step = spread / (63 * 4.6)
    start = {
        Type.Q4_K: [*_halves(step, 7.5 * step), *[255] * 12],  # every sub-scale and sub-bias is 63
        Type.Q8_0: _halves(spread / 74),
        Type.MXFP4: [127 + round(math.log2(spread / 3))],
    }[kind]
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(list(name.encode())).integers(0, 256, (DISTINCT_BLOCKS, size), np.uint8)
    blocks[:, : len(start)] = start
    return np.resize(blocks, (*shape[:-1], shape[-1] // weights * size)), kind


def write(path, name):
    fill = partial(random_matrix, experts_type=Type.MXFP4 if name == "gpt-oss" else None)
    return sketch_of(name, SIZES[name]).write(path, fill)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("names", nargs="*", default=list(SIZES), help=f"any of {', '.join(SIZES)}")
    args = parser.parse_args()
    print(f"{'':51}    ingle llama.cpp   ratio  limit")
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            path = write(Path(folder, f"{name}.gguf"), name)
            for row in compare(path, args.peer, args.threads, rounds=args.rounds):
                print(row, flush=True)


if __name__ == "__main__":
    main()
