"""`ingle serve` beside llama-server, with the same file, threads and client, and beside ingle's own Python API.

Speculation is off, since the text of a random-weight file repeats and would flatter it.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path

import ingle
from benchmarks.serving import chunks, client, ingle_serve, started

SAMPLING = {"temperature": 0, "ignore_eos": True}


def prompts(count, length):
    """Distinct from their first token on, so that no cache helps."""
    rng = random.Random(f"{count} {length}")
    return [[rng.randrange(1000, 30000) for _ in range(length)] for _ in range(count)]


async def complete(http, prompt, tokens):
    """The seconds from the first token to the last."""
    body = {"prompt": prompt, "max_tokens": tokens, "stream_options": {"include_usage": True}} | SAMPLING
    first = usage = None
    async for chunk in chunks(http, "/v1/completions", body):
        first = first or time.perf_counter()
        usage = chunk.get("usage") or usage
    if not usage or usage["completion_tokens"] != tokens:
        raise SystemExit(f"asked for {tokens} tokens and got {usage}")
    return time.perf_counter() - first


async def throughput(url, args):
    async with client(url, 600) as http:
        await complete(http, prompts(1, 16)[0], 4)
        start = time.perf_counter()
        await asyncio.gather(*(complete(http, one, args.tokens) for one in prompts(args.clients, args.prompt_tokens)))
        return args.clients * args.tokens / (time.perf_counter() - start)


async def decode_rate(url, prompt, tokens):
    async with client(url, 600) as http:
        return (tokens - 1) / await complete(http, prompt, tokens)


def python_decode_rate(model, prompt, tokens):
    times = [time.perf_counter() for _ in model.stream_complete(prompt, max_tokens=tokens, **SAMPLING)]
    return (tokens - 1) / (time.perf_counter() - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--model", default="qwen3-0.6b-shape-Q4_K_M.gguf")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=100)
    args = parser.parse_args()
    path = args.models / args.model

    with ingle.load(path, threads=args.threads, speculate=False) as model:
        threads = model.info.threads
        with ingle_serve(path, "--threads", threads, "--no-speculate") as (_, url):
            ours = asyncio.run(throughput(url, args))
            pairs = [
                (asyncio.run(decode_rate(url, prompt, args.tokens)), python_decode_rate(model, prompt, args.tokens))
                for prompt in prompts(3, 32)
            ]
    over_http, in_python = map(max, zip(*pairs, strict=True))

    context = args.clients * (args.prompt_tokens + args.tokens + 64)
    peer = [args.peer / "llama-server", "-m", path, "-t", threads, "-np", args.clients, "-c", context, "--log-disable"]
    with started(peer) as (_, url):
        theirs = asyncio.run(throughput(url, args))

    print(f"{args.model}, {threads} threads, generated tokens per second")
    work = f"{args.clients} clients, {args.prompt_tokens} + {args.tokens} tokens each"
    print(f"{work}: {ours:.1f}, llama-server {theirs:.1f}, ratio {ours / theirs:.2f} (target 2.5)")
    print(f"one client: {over_http:.1f}, Python API {in_python:.1f}, ratio {over_http / in_python:.2f} (target 0.95)")


if __name__ == "__main__":
    main()
