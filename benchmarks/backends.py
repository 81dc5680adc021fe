"""ingle's public API on the llama.cpp backend, beside llama-bench on the same build. The target is 0.95 for both rows.

llama-cpp-python must be importable. Caching and speculation are off, as llama-bench has neither.
"""

import argparse
import json
import os
import random
import subprocess
from pathlib import Path

import ingle


def our_rates(model, args):
    prompt = random.Random(0).choices(range(1000, 30000), k=args.prompt_tokens)
    prefill = model.complete(prompt, max_tokens=1).metrics.total_time
    decode = model.complete(prompt[:1], max_tokens=args.tokens, ignore_eos=True, seed=0).metrics.total_time
    return args.prompt_tokens / prefill, args.tokens / decode


def peer_rates(path, threads, args):
    sizes = ["-p", args.prompt_tokens, "-n", args.tokens, "-t", threads, "-ngl", 999 if args.device == "gpu" else 0]
    command = [args.peer / "llama-bench", "-m", path, *map(str, sizes), "-r", "1", "-o", "json"]
    return [row["avg_ts"] for row in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder, with its shared libraries")
    parser.add_argument("--model", default="qwen3-0.6b-shape-Q4_K_M.gguf")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(args.peer)
    path = args.models / args.model

    config = {"device": args.device, "threads": args.threads, "prefix_cache": False, "speculate": False}
    with ingle.load(path, backend="llama.cpp", context_length=8192, **config) as model:
        rounds = [(our_rates(model, args), peer_rates(path, model.info.threads, args)) for _ in range(args.rounds)]
    print(f"{args.model}, tokens per second, best of {args.rounds}: ingle, llama-bench, ratio")
    for index, work in enumerate((f"prefill {args.prompt_tokens}", f"decode {args.tokens}")):
        ours, peer = (max(rates[index] for rates in side) for side in zip(*rounds, strict=True))
        print(f"{work:12} {ours:9.1f} {peer:9.1f} {ours / peer:6.2f}")


if __name__ == "__main__":
    main()
