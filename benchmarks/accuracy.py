"""How far ingle and llama.cpp each stray from exact arithmetic on the same file's weights.

The figure is the mean KL divergence of the next-token distribution from that of a float32 NumPy forward pass, over
384 tokens of Python source. The target is at most 1.25 times llama.cpp's. llama-cpp-python must be importable.
"""

import argparse
import inspect
import os
import textwrap
from pathlib import Path

import numpy as np

import ingle
from tests.reference import float_logits, mean_divergence


def peer_logits(path, tokens):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=512, logits_all=True, n_threads=2, verbose=False)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder, with its shared libraries")
    parser.add_argument("names", nargs="*", default=[f"smollm2-135m-{kind}" for kind in ("Q8_0", "Q4_0", "Q4_K_M")])
    args = parser.parse_args()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(args.peer)
    print(f"{'':24}   ingle llama.cpp  ratio")
    for name in args.names:
        path = args.models / f"{name}.gguf"
        with ingle.load(path) as model:
            tokens = model.tokenizer.encode(inspect.getsource(textwrap))[:384]
            logits = model.logits(tokens)
        exact = float_logits(path, tokens)
        ours, peer = mean_divergence(exact, logits), mean_divergence(exact, peer_logits(path, tokens))
        print(f"{name:24} {ours:.5f}   {peer:.5f}  {ours / peer:5.2f}")


if __name__ == "__main__":
    main()
