"""Many clients on one server, a third hanging up at random. Fails on a 5xx, a stuck request or growing memory."""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from benchmarks.serving import chunks, client, ingle_serve

STUCK_SECONDS = 120
GROWTH_ALLOWED = 1.05
WORDS = ["river", "stone", "lamp", "winter", "market", "violin", "harbour", "thread", "orchard", "signal"]


async def ask(http, rng):
    text = "Write a story with these words: " + " ".join(rng.choices(WORDS, k=rng.randint(3, 80)))
    messages, tokens = [{"role": "user", "content": text}], rng.randint(4, 48)
    path, body = rng.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "max_tokens": tokens}),
            ("/v1/completions", {"prompt": text, "max_tokens": tokens}),
            ("/v1/responses", {"input": text, "max_output_tokens": tokens}),
            ("/v1/messages", {"messages": messages, "max_tokens": tokens}),
        ]
    )
    if rng.random() < 0.3:
        (await http.post(path, json=body)).raise_for_status()
        return "answered"
    errors = [
        chunk async for chunk in chunks(http, path, body) if "error" in chunk or "failed" in chunk.get("type", "")
    ]
    return "error in stream" if errors else "answered"


async def keep_asking(http, number, deadline, outcomes):
    rng, hangs_up = random.Random(number), number % 3 == 0
    while time.monotonic() < deadline:
        try:
            outcome = await asyncio.wait_for(ask(http, rng), rng.expovariate(1 / 3) if hangs_up else STUCK_SECONDS)
        except TimeoutError:
            outcome = "hung up" if hangs_up else "stuck"
        except httpx.HTTPStatusError as error:
            outcome = f"status {error.response.status_code}"
        except httpx.TransportError as error:
            outcome = type(error).__name__
        outcomes[outcome] += 1


async def soak(server, url, args):
    outcomes, memory = Counter(), []
    deadline = time.monotonic() + args.seconds
    async with client(url, None) as http:
        clients = asyncio.gather(*(keep_asking(http, number, deadline, outcomes) for number in range(args.clients)))
        while time.monotonic() < deadline:
            await asyncio.sleep(args.seconds / 100)
            memory.append(server.memory_info().rss / 1e6)
        await clients
        await asyncio.sleep(2)  # for the server to notice the last hang-ups
        if "ingle_requests_in_flight 0.0" not in (await http.get("/metrics")).text:
            outcomes["left running in the server"] += 1
    return outcomes, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--model", default="smollm2-135m-Q8_0.gguf")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    # The prefix cache grows to its budget by design, so the budget is one that fills early in the run.
    flags = ["--cache-bytes", "256MB", *(["--threads", args.threads] if args.threads else [])]
    with ingle_serve(args.models / args.model, *flags) as (process, url):
        outcomes, memory = asyncio.run(soak(psutil.Process(process.pid), url, args))

    third = len(memory) // 3
    middle, last = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(f"{args.clients} clients for {args.seconds:g} s: {dict(outcomes)}")
    print(f"memory: {middle:.0f} MB in the middle third, {last:.0f} MB in the last, ratio {last / middle:.3f}")
    if set(outcomes) - {"answered", "hung up"} or not outcomes["answered"] or last > GROWTH_ALLOWED * middle:
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
