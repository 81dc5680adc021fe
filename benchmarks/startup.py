"""Time from process start, and peak memory, each in a new process."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ingle

FIRST_TOKEN = """
import ingle, os, sys
ingle.load(sys.argv[1]).chat("What is the capital of France?", max_tokens=1)
os._exit(0)
"""
PEAK = """
import ingle, resource, sys
ingle.load(sys.argv[1]).complete(list(range(1000, 2900)), max_tokens=100, ignore_eos=True)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def seconds(*arguments, rounds=5, **environment):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    args = parser.parse_args()
    print(f"import ingle: {seconds('-c', 'import ingle'):.3f} s (target 0.15)")
    print(f"ingle --help: {seconds('-m', 'ingle', '--help'):.3f} s (target 0.3)")
    for name, target in (("smollm2-135m-Q8_0", 1), ("qwen3-1.7b-shape-Q4_K_M", 2.5), ("qwen3-1.7b-shape-Q1_0", None)):
        path = args.models / f"{name}.gguf"
        warm = seconds("-c", FIRST_TOKEN, path)
        with tempfile.TemporaryDirectory() as empty:
            cold = seconds("-c", FIRST_TOKEN, path, rounds=1, INGLE_CACHE_DIR=empty)
        print(f"{name}: first token in {warm:.2f} s (target {target}); compiling adds {cold - warm:.1f} s (target 15)")
        peak, info = int(subprocess.check_output([sys.executable, "-c", PEAK, path])), ingle.Model(path).info
        allowed = 1.15 * info.file_bytes + 2000 * info.cache_bytes_per_token + 300e6
        print(f"{name}: peak memory with 2,000 tokens {peak / 1e6:.0f} MB (target {allowed / 1e6:.0f})")


if __name__ == "__main__":
    main()
