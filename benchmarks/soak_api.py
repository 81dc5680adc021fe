"""Threads, async tasks, sessions and cancels on one model. Fails on a lost or wrong reply, or on growing memory."""

import argparse
import asyncio
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import ingle

WORDS = ["river", "stone", "why", "count", "the", "green", "seven", "tell", "me", "about", "a", "door", "é", "🌵"]
PATIENCE = 300  # seconds after which a request counts as lost
GROWTH_LIMIT = 20 << 20


def question(dice):
    return " ".join(dice.choices(WORDS, k=dice.choice([3, 20, 120])))


def options(dice):
    constraint = dice.choice([{}, {}, {}, {"regex": "[a-z ]{5,40}"}, {"n": 2}, {"logprobs": 2}])
    return {"max_tokens": dice.randint(1, 32), "timeout": PATIENCE} | constraint


def read(stream, dice):
    """Reads a stream, and perhaps ends it on the way."""
    ending, text = dice.choice([None, None, stream.stop, stream.cancel]), ""
    for piece in stream:
        text += piece
        if ending and dice.random() < 0.3:
            ending()
    assert text == stream.reply.text
    return stream.reply


def stateless(model, dice, going):
    while going():
        if dice.random() < 0.2:
            model.stream_chat(question(dice))
            with suppress(ingle.RequestTimeoutError):
                model.chat(question(dice), timeout=0.05)
            yield "dropped or timed out"
        yield read(model.stream_chat(question(dice), **options(dice)), dice).finish_reason


def conversations(model, dice, going):
    with tempfile.TemporaryDirectory() as folder:
        while going():
            with model.session("Be brief.") as session:
                turns = 0
                for _ in range(3):
                    reply = read(session.stream_chat(question(dice), **options(dice)), dice)
                    turns += reply.finish_reason != "cancelled"
                    yield reply.finish_reason
                    if dice.random() < 0.2:
                        session.save(Path(folder) / "chat")
                        session.restore(Path(folder) / "chat")
                    assert len(session.messages) == 1 + 2 * turns


def seeded(model, _, going):
    """The same request gives the same reply, whatever else is going on."""
    expected = None
    while going():
        tokens = model.chat("Name three rivers.", seed=1, max_tokens=16, timeout=PATIENCE).token_ids
        assert tokens == (expected := expected or tokens)
        yield "seeded"


def tasks(model, dice, going):
    async def one():
        stream = model.stream_chat(question(dice), **options(dice))
        if dice.random() < 0.3:
            with suppress(TimeoutError):
                await asyncio.wait_for(stream, dice.random())
        assert "".join([piece async for piece in stream]) == (await stream).text
        return stream.reply.finish_reason

    async def several():
        return await asyncio.gather(*(one() for _ in range(4)))

    while going():
        yield from asyncio.run(several())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    path, process, over = args.models / "smollm2-135m-Q8_0.gguf", psutil.Process(), threading.Event()
    clients, memory = [stateless, stateless, conversations, conversations, seeded, tasks], []
    # The cache is small, so that it is full early and requests compete for it.
    model = ingle.load(path, threads=args.threads, context_length=1024, cache_bytes=48 << 20)
    with model, ThreadPoolExecutor(len(clients)) as pool:
        runs = [
            pool.submit(Counter, client(model, random.Random(seed), lambda: not over.is_set()))
            for seed, client in enumerate(clients)
        ]
        try:
            while len(memory) < 100 and not any(run.done() for run in runs):
                time.sleep(args.minutes * 60 / 100)
                memory.append(process.memory_info().rss)
        finally:
            over.set()
        outcomes = sum((run.result() for run in runs), Counter())
        model.complete([1], max_tokens=1)  # the engine has now seen every dropped stream
        assert model.active_requests == 0
    early, late = statistics.median(memory[25:50]), statistics.median(memory[75:])
    print(f"{outcomes.total()} requests, none lost: {dict(outcomes)}")
    print(f"memory: {early / 2**20:.0f} MiB in the second quarter, {late / 2**20:.0f} MiB in the last")
    if late - early > GROWTH_LIMIT:
        raise SystemExit("memory grew")


if __name__ == "__main__":
    main()
