"""Sizes and conditions that the kernels were not tuned to, each beside the plain case in the same run."""

import argparse
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import ingle
from ingle.api import speed


def rates(model):
    decode = max(speed.decode_rate(model, 64) for _ in range(2))
    return f"prefill {speed.prefill_rate(model, 256):7.1f}, decode {decode:6.1f} tokens/s"


def contention(path):
    with ingle.load(path, speculate=False) as model:
        rates(model)
        print(f"{'alone':32}", rates(model))
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        print(f"{'idle':32} {(time.process_time() - before) / 2:.3%} of a core")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                print(f"{'beside a busy process':32}", rates(model))
            finally:
                busy.kill()
    for threads in (1, 4, 64):
        with ingle.load(path, speculate=False, threads=threads) as model:
            print(f"{f'{threads} threads':32}", rates(model))


def lengths(model):
    for length in (1, 7, 33, 131, 1001):
        print(f"{f'prefill {length}':32} {max(speed.prefill_rate(model, length) for _ in range(2)):7.1f} tokens/s")
    history = speed.random_prompt(model, 16384)
    seconds = timeit.timeit(lambda: model.complete(history, max_tokens=1), number=1)
    print(f"{'prefill 16384':32} {len(history) / seconds:7.1f} tokens/s")
    print(f"{'decode after 16384':32} {speed.decode_rate(model, 32, history):7.1f} tokens/s")


def options(model):
    cases = {"plain": {}, "logprobs=20": {"logprobs": 20}, "top_k=0": {"top_k": 0}, "n=4": {"n": 4}, "n=40": {"n": 40}}
    cases["penalties"] = {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    for name, chosen in cases.items():
        reply = model.complete("Once", max_tokens=64, ignore_eos=True, **chosen)
        print(f"{name:32} {reply.usage.completion_tokens / reply.metrics.total_time:7.1f} tokens/s")


def sessions(model):
    for words in (200, 2000):
        with tempfile.TemporaryDirectory() as folder, model.session(max_tokens=1) as session:
            session.chat("word " * words)
            path, started = Path(folder, "saved"), time.perf_counter()
            session.save(path)
            saved = time.perf_counter()
            session.restore(path)
            times = f"save {saved - started:.2f} s, restore {time.perf_counter() - saved:.2f} s"
            print(f"{f'session of {words} words':32} {times}, {path.stat().st_size / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--model", default="qwen3-0.6b-shape-Q4_K_M.gguf")
    args = parser.parse_args()
    contention(args.models / args.model)
    with ingle.load(args.models / args.model, speculate=False) as model:
        options(model)
        sessions(model)
        lengths(model)


if __name__ == "__main__":
    main()
