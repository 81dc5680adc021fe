"""Times one-token requests while other clients send n=64, bulk embeddings and long prompts, and hang up at random.

Fails if the 99th percentile is above 1.5 s, on any error, or if work outlives its client.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np

from benchmarks.serving import client, ingle_serve
from benchmarks.soak import WORDS

TARGET_SECONDS = 1.5
STUCK_SECONDS = 30
PATIENCE_SECONDS = (0.2, 10)  # after which a heavy client hangs up
PAUSE_SECONDS = 0.1


def text(rng, words):
    """Random, so that the prefix cache saves nothing."""
    return " ".join(rng.choices(WORDS, k=words))


def chat(rng, words, **fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text(rng, words)}], **fields}


LOADS = {
    "n=64": lambda rng: chat(rng, 20, n=64, max_tokens=200, ignore_eos=True, stream=rng.random() < 0.5),
    "embeddings": lambda rng: ("/v1/embeddings", {"input": [text(rng, 30) for _ in range(2000)]}),
    "long prompt": lambda rng: chat(rng, 4000, max_tokens=8),
}


async def post(http, path, body, patience):
    try:
        response = await asyncio.wait_for(http.post(path, json=body), patience)
    except TimeoutError:
        return "hung up"
    except httpx.TransportError as error:
        return type(error).__name__
    if not response.is_success:
        return f"status {response.status_code}"
    return "error in stream" if 'data: {"error"' in response.text else "answered"


async def load(http, kind, number, caller, outcomes):
    rng = random.Random(f"{kind} {number}")
    while True:
        path, body = LOADS[kind](rng)
        outcomes[await post(http, path, body | caller, rng.uniform(*PATIENCE_SECONDS))] += 1
        await asyncio.sleep(PAUSE_SECONDS)


async def probe(http, seconds, outcomes):
    rng, times, deadline = random.Random(0), [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        await asyncio.sleep(rng.uniform(0, 2 * PAUSE_SECONDS))
        started = time.monotonic()
        outcome = await post(http, *chat(rng, 8, max_tokens=1), STUCK_SECONDS)
        times.append(time.monotonic() - started)
        outcomes["stuck" if outcome == "hung up" else outcome] += 1
    return times


async def soak(url, args):
    small, heavy = Counter(), Counter()
    async with client(url, None) as http:
        await post(http, *chat(random.Random(1), 8, max_tokens=1), STUCK_SECONDS)  # the template is read on first use
        async with asyncio.TaskGroup() as tasks:
            loads = [
                tasks.create_task(load(http, kind, n, {} if args.one_caller else {"user": f"{kind} {n}"}, heavy))
                for kind in LOADS
                for n in range(args.clients)
            ]
            times = await probe(http, args.seconds, small)
            for task in loads:
                task.cancel()
        await asyncio.sleep(2)  # for the server to notice the last hang-ups
        if "ingle_requests_in_flight 0.0" not in (await http.get("/metrics", timeout=STUCK_SECONDS)).text:
            heavy["left running in the server"] += 1
    return times, small, heavy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--clients", type=int, default=2, help="of each heavy kind")
    parser.add_argument("--one-caller", action="store_true", help="give all clients the same cache key")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    with ingle_serve(args.model, *(["--threads", args.threads] if args.threads else [])) as (_, url):
        times, small, heavy = asyncio.run(soak(url, args))

    median, slow = np.percentile(times, [50, 99], method="higher")
    print(f"{args.clients * len(LOADS)} heavy clients on {Path(args.model).name} for {args.seconds:g} s: {dict(heavy)}")
    print(f"one-token requests: {dict(small)}")
    print(f"median {median:.2f} s, 99th percentile {slow:.2f} s, slowest {max(times):.2f} s")
    if set(small) != {"answered"} or set(heavy) - {"answered", "hung up"} or slow > TARGET_SECONDS:
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
