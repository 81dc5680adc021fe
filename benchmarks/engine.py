"""What the engine adds to the kernels: the prefix cache, speculation, sampling, cancelling, and its own overhead."""

import argparse
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

import ingle
from benchmarks.speed import DECODE, peer_rate
from ingle.api import speed
from ingle.engine.sampler import Sampler

SOURCE = '''def merge_intervals(intervals):
    """Return the union of closed intervals as a sorted list."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def total_length(intervals):
    """Return how much of the line the intervals cover."""
    return sum(end - start for start, end in merge_intervals(intervals))


def gaps(intervals):
    """Return the stretches that lie between the intervals."""
    merged = merge_intervals(intervals)
    return [(left[1], right[0]) for left, right in zip(merged, merged[1:])]
'''
REWRITE = f"```python\n{SOURCE}```\n\nRewrite this file, renaming the function gaps to holes. Change nothing else."
OPEN_ENDED = ["Write a story about a lighthouse keeper.", "Why do people enjoy travelling?", "Describe an autumn day."]


def report(name, ours, other, unit, ratio, target):
    print(f"{name:48} {ours:9.3f} {other:9.3f} {unit:9} {ratio:>8}  (target {target})", flush=True)


def cached_turn(model):
    history = speed.random_prompt(model, 2000)
    cold = model.complete(history, max_tokens=1).metrics.time_to_first_token
    warm = model.complete(history + speed.random_prompt(model, 20), max_tokens=1).metrics.time_to_first_token
    report("first token after 2,000 cached, and cold", warm, cold, "s", f"{cold / warm:.1f}x", "20x")


def cancelling(model):
    """Until the reply is there, and until the engine has left the step and answered the next request."""
    waits = []
    for delay in (0.5, 0.6, 0.7):
        stream = model.stream_complete(speed.random_prompt(model, 2000))
        timer = threading.Timer(delay, stream.cancel)
        started = time.perf_counter() + delay
        timer.start()
        assert stream.reply.finish_reason == "cancelled"
        ended = time.perf_counter() - started
        waits.append((ended, ended + model.complete([1], max_tokens=1).metrics.queue_time))
    ended, free = np.max(waits, axis=0)
    report("cancel in prefill: reply, and engine free", ended, free, "s", "", "0.25 s")


def sampling(model):
    """Timed between real steps, which leave the sampler's code and data out of the CPU's caches."""
    sample, times = Sampler.sample, []

    def timed(*arguments):
        started = time.perf_counter()
        token = sample(*arguments)
        times.append(time.perf_counter() - started)
        return token

    with mock.patch.object(Sampler, "sample", timed):
        step = 1 / max(speed.decode_rate(model, 64) for _ in range(3))
    seconds = float(np.median(times))
    report("default sampling, and a Q1_0 step", seconds * 1e3, step * 1e3, "ms", f"{seconds / step:.2%}", "under 3%")


def speculation(path, peer, threads):
    with ingle.load(path, threads=threads) as fast, ingle.load(path, threads=threads, speculate=False) as plain:
        ours = max(fast.chat(REWRITE, temperature=0, max_tokens=200).metrics.tokens_per_second for _ in range(2))
        if peer:
            other, name, target = peer_rate(path, DECODE, peer, threads, 1), "llama.cpp", "2.5x"
        else:
            other = plain.chat(REWRITE, temperature=0, max_tokens=200).metrics.tokens_per_second
            name, target = "speculation off", "none"
        report(f"rewriting a file, and {name}", ours, other, "tokens/s", f"{ours / other:.2f}x", target)

        seconds = np.empty((2, len(OPEN_ENDED), 2))  # round, prompt, model; seeded, so both write the same tokens
        for index in np.ndindex(seconds.shape):
            reply = (fast, plain)[index[2]].chat(OPEN_ENDED[index[1]], seed=1, max_tokens=80, ignore_eos=True)
            seconds[index] = reply.metrics.decode_time
        on, off = seconds.min(axis=0).sum(axis=0)
        report("open-ended text, speculation on and off", on, off, "s", f"{on / off - 1:+.1%}", "under +3%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, help="llama.cpp's bin folder")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with ingle.load(args.models / "qwen3-1.7b-shape-Q4_K_M.gguf", threads=args.threads) as model:
        threads = model.info.threads
        cached_turn(model)
        cancelling(model)
    with ingle.load(args.models / "qwen3-1.7b-shape-Q1_0.gguf", threads=threads, speculate=False) as model:
        sampling(model)
    speculation(args.models / "smollm2-360m-Q8_0.gguf", args.peer, threads)


if __name__ == "__main__":
    main()
