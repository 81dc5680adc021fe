"""Prefill and decode through ingle's public API, beside native llama.cpp at its best settings, in one run.

A row is met at its target ratio, or at 55% of the arithmetic limit (prefill) or 88% of the memory limit (decode).
"""

import argparse
import json
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

import ingle
from ingle.api import speed

PROMPT, TOKENS = 512, 64
LARGE, SMALL = "qwen3-1.7b-shape", "smollm2-360m"


@dataclass(frozen=True)
class Work:
    kind: str  # "prefill" or "decode"
    depth: int = 0  # tokens already in the context
    streams: int = 1

    def __str__(self):
        return self.kind + f" after {self.depth}" * bool(self.depth) + f", {self.streams} streams" * (self.streams > 1)


PREFILL, DECODE = Work("prefill"), Work("decode")
TARGETS = {
    f"{LARGE}-Q4_K_M": {
        PREFILL: 3.2,
        DECODE: 1.35,
        Work("prefill", 4096): 2.7,
        Work("decode", 4096): 1.55,
        Work("decode", streams=8): 3.5,
    },
    f"{LARGE}-Q4_0": {PREFILL: 3.8, DECODE: 1.45},
    f"{LARGE}-Q8_0": {PREFILL: 5, DECODE: 1.25},
    f"{LARGE}-Q2_0": {PREFILL: 9, DECODE: 2.3},
    f"{LARGE}-Q1_0": {PREFILL: 9, DECODE: 3.5},
    f"{SMALL}-Q8_0": {PREFILL: 4.5, DECODE: 1.35},
}


@dataclass(frozen=True)
class Row:
    model: str
    work: str
    ours: float
    peer: float
    limit: float

    def __str__(self):
        figures = f"{self.ours:8.1f} {self.peer:8.1f} {self.ours / self.peer:6.2f}x {self.ours / self.limit:6.0%}"
        return f"{self.model:28} {self.work:22} {figures}"


def _output(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True).stdout


def peer_rate(path, work, peer, threads, rounds):
    """The best sample over flash attention and repacking, each on and off."""
    common, rates = ["-m", path, "-t", threads], []
    if work.streams > 1:
        sizes = ["-npp", 1, "-ntg", TOKENS, "-npl", ",".join([str(work.streams)] * rounds), "-c", 2048]
        for flags in (["-fa", fa, repack] for fa in ("on", "off") for repack in ("--repack", "--no-repack")):
            lines = _output(peer / "llama-batched-bench", *common, *sizes, *flags, "--output-format", "jsonl")
            rates += [json.loads(line)["speed_tg"] for line in lines.splitlines() if line.startswith("{")]
        return max(rates)
    sizes = ["-p", PROMPT, "-n", 0] if work.kind == "prefill" else ["-p", 0, "-n", TOKENS]
    settings = ["-fa", "on,off", "--repack", "1" if work.depth else "0,1", "-d", work.depth, "-r", rounds]
    rows = json.loads(_output(peer / "llama-bench", *common, *sizes, *settings, "--no-warmup", "-o", "json"))
    return max(rate for row in rows for rate in row["samples_ts"])


def our_rate(model, work, history, rounds):
    after = history[: work.depth]
    if after:
        model.complete(after, max_tokens=1)
    if work.kind == "prefill":
        return max(speed.prefill_rate(model, PROMPT, after) for _ in range(rounds))
    return max(speed.decode_rate(model, TOKENS, after, work.streams) for _ in range(rounds))


def compare(path, peer, threads, works=(PREFILL, DECODE), rounds=3):
    """Yields a `Row` for each work."""
    with ingle.load(path, threads=threads, speculate=False) as model:
        history = speed.random_prompt(model, max(work.depth for work in works))
        for work in works:
            peer_best = peer_rate(path, work, Path(peer), threads, rounds)
            ours = our_rate(model, work, history, rounds)
            # Measured for each row, since a shared machine's memory is faster at some times than at others.
            context = work.streams * (work.depth + TOKENS // 2)
            limits = speed.limits(model, speed.machine_ceilings(threads), context)
            limit = limits.prefill if work.kind == "prefill" else limits.decode * work.streams
            yield Row(Path(path).stem, str(work), ours, peer_best, limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="a folder of NAME-TYPE.gguf files")
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("names", nargs="*", default=list(TARGETS), help="files to time, without .gguf")
    args = parser.parse_args()
    ceilings, rows = speed.machine_ceilings(args.threads), []
    print(f"memory {ceilings.bytes_per_second / 1e9:.1f} GB/s, int8 {ceilings.products_per_second / 1e9:.0f} GMAC/s")
    print(f"{'':51}    ingle llama.cpp   ratio  limit")
    for name in args.names:
        targets = TARGETS.get(name, {PREFILL: None, DECODE: None})
        results = compare(args.models / f"{name}.gguf", args.peer, args.threads, list(targets), args.rounds)
        for row, (work, target) in zip(results, targets.items(), strict=True):
            enough = row.limit * (0.55 if work.kind == "prefill" else 0.88)
            verdict = (
                target and f"target {target}x: {'met' if row.ours >= min(target * row.peer, enough) else 'MISSED'}"
            )
            print(row, verdict or "", flush=True)
            rows.append(asdict(row))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
