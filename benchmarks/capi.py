"""Decoding through the C callback, beside a stream of the Python API. The target is 0.97.

The default model is the smallest, on which the cost of each callback weighs most.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import ingle
from ingle.capi.build import build

PROMPT = "Once upon a time"


def compile_host(folder):
    build(folder)
    source, flags = Path(__file__).with_suffix(".c"), [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lingle"]
    subprocess.run(["cc", "-O2", source, *flags, "-o", folder / "host"], check=True)
    return folder / "host"


def c_seconds(host):
    print(file=host.stdin, flush=True)
    return float(host.stdout.readline())


def python_seconds(model, options):
    start = time.perf_counter()
    for _ in model.stream_complete(PROMPT, **options):
        pass
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, help="not used: the peer is ingle's Python API")
    parser.add_argument("--model", default="smollm2-135m-Q8_0.gguf")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    source, config = str(args.models / args.model), {"threads": args.threads, "speculate": False}
    options = {"max_tokens": args.tokens, "ignore_eos": True, "seed": 0}

    with tempfile.TemporaryDirectory() as folder, ingle.load(source, **config) as model:
        requests = json.dumps({"source": source} | config), json.dumps({"prompt": PROMPT} | options)
        command = [compile_host(Path(folder)), *requests]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
            rounds = [(c_seconds(host), python_seconds(model, options)) for _ in range(args.rounds)]
    through_c, through_python = (args.tokens / min(side) for side in zip(*rounds, strict=True))
    print(f"{args.model}, tokens per second, best of {args.rounds}: C callback, Python API, ratio")
    print(f"decode {args.tokens} {through_c:9.1f} {through_python:9.1f} {through_c / through_python:6.2f}")


if __name__ == "__main__":
    main()
