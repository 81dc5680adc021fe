"""Constrained decoding against unconstrained, the validity of constrained replies, prompt building and parsing."""

import argparse
import json
import time
from pathlib import Path

import jsonschema

import ingle
from ingle.chat.dialects import DIALECTS, THINK
from ingle.chat.format import ChatFormat
from ingle.chat.parser import ReplyParser, ReplySyntax
from ingle.chat.tools import Offer, read_tools

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "population": {"type": "integer", "minimum": 0, "maximum": 50_000_000},
        "climate": {"enum": ["dry", "mild", "cold"]},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 2},
    },
    "required": ["name", "population", "climate"],
}


def tool(name):
    return {"name": name, "description": "Records a city in the travel guide, with its sights.", "parameters": CITY}


def best_seconds(work, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def decoding(model, tokens):
    """One long string, so that every token is sampled and none comes free by being forced."""
    settings = {"max_tokens": tokens, "min_tokens": tokens, "seed": 1}
    variants = {
        "unconstrained": {},
        "schema": {"schema": {"type": "string", "minLength": 20 * tokens}},
        "tools offered": {"tools": [tool("add_city")]},
    }
    rates = dict.fromkeys(variants, 0.0)
    longer = model.count_chat_tokens("Describe Paris.", **variants["tools offered"])
    for _ in range(3):
        for name, options in variants.items():
            padding = " the" * (longer - model.count_chat_tokens("Describe Paris.", **options))  # equal contexts
            reply = model.chat("Describe Paris." + padding, **settings, **options)
            rates[name] = max(rates[name], reply.metrics.tokens_per_second)
    free = rates.pop("unconstrained")
    for name, rate in rates.items():
        print(f"decoding, {name}: {rate:.1f} tokens/s, unconstrained {free:.1f}, ratio {rate / free:.3f}")


def validity(model, count):
    variants = {
        "schema": {"schema": CITY},
        "required": {
            "tools": [tool("add_city"), tool("add_town")],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
    }
    for name, options in variants.items():
        finished, started = [], 0
        while len(finished) < count and started < 4 * count:
            batch = min(20, count - len(finished))
            reply = model.chat("Record Paris.", temperature=1, seed=started, n=batch, max_tokens=300, **options)
            finished += [choice for choice in reply.choices if choice.finish_reason != "length"]
            started += batch
        valid = 0
        for choice in finished:
            values = [json.loads(choice.text)] if name == "schema" else [call.arguments for call in choice.tool_calls]
            valid += bool(values) and all(map(jsonschema.Draft202012Validator(CITY).is_valid, values))
        print(f"valid, {name}: {valid} of {len(finished)} finished replies ({started} started)")


def prompt_building(tokenizer, templates):
    history = []
    for turn in range(50):
        call = {"id": f"call_{turn}", "name": f"tool_{turn % 40}", "arguments": '{"name": "Paris", "population": 2}'}
        history += [
            {"role": "user", "content": f"Please add city number {turn} to the guide, with what is worth seeing."},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"call_{turn}", "content": '{"saved": true, "warnings": []}'},
            {"role": "assistant", "content": "The city is in the guide now. Tell me which one to add next."},
        ]
    options = ingle.Options(tools=[tool(f"tool_{number}") for number in range(40)])
    for name, source in templates.items():
        chat = ChatFormat(tokenizer, source, None)
        seconds = best_seconds(lambda chat=chat: chat.prepare(history, options))
        count = len(chat.prepare(history, options).token_ids)
        print(f"200 turns and 40 tools, {name}: {seconds * 1000:.1f} ms for {count} tokens, target 50 ms")


def parsing():
    offer = Offer(read_tools([tool("add_city")]))

    def parse(dialect, size):
        words = "some {words} and <tags> " * (size // 48)
        output = words + dialect.write(
            [{"id": "a1b2c3d4e", "function": {"name": "add_city", "arguments": {"name": words}}}]
        )
        parser = ReplyParser(ReplySyntax(dialect, offer, THINK))
        events = [event for at in range(0, len(output), 4) for event in parser.push(output[at : at + 4])]
        assert (events + parser.finish(False))[-1].tool_call

    for dialect in DIALECTS:
        if dialect.name in ("hermes", "qwen3-coder"):
            short, long = (best_seconds(lambda d=dialect, n=size: parse(d, n), 2) / size for size in (20_000, 320_000))
            figures = f"{long * 1e6:.2f} us a character at 320k, {short * 1e6:.2f} at 20k"
            print(f"parsing, {dialect.name}: {figures}, ratio {long / short:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--model", default="smollm2-135m-Q8_0.gguf")
    parser.add_argument("--templates", type=Path, help="a folder of .jinja files to time besides the model's own")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--replies", type=int, default=200)
    args = parser.parse_args()
    threads = {"threads": args.threads} if args.threads else {}
    with ingle.load(args.models / args.model, backend=args.backend, speculate=False, **threads) as model:
        files = sorted(args.templates.glob("*.jinja")) if args.templates else []
        templates = {"the model's template": model.template.source} | {f.stem: f.read_text("utf-8") for f in files}
        prompt_building(model.tokenizer, templates)
        parsing()
        decoding(model, args.tokens)
        validity(model, args.replies)


if __name__ == "__main__":
    main()
