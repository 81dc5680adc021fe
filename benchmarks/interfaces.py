"""Every feature through every interface that has it, on a usual input and on one ten times as large.

The model is small, so that what an interface adds is not hidden. Each interface has its own copy and gets the same
seeded requests. The command line's times include starting a process and loading the model.
"""

import argparse
import ctypes
import json
import random
import subprocess
import sys
import tempfile
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gguf
import httpx
import numpy as np

import ingle
from benchmarks.chat import CITY, tool
from benchmarks.serving import ingle_serve
from ingle.capi.build import build
from tests.gguf.files import write_gguf

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "under", "three", "bridges", "of", "grey", "stone")
PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}


def prose(words, seed):
    return " ".join(random.Random(repr((words, seed))).choices(WORDS, k=words))


def write_adapter(path, base, rank=16):
    """A random LoRA on every matrix of every layer."""
    rng, tensors = np.random.default_rng(0), {}
    for tensor in gguf.GGUFReader(base).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            width, height = map(int, tensor.shape)
            for side, shape in (("a", (rank, width)), ("b", (height, rank))):
                tensors[f"{tensor.name}.lora_{side}"] = rng.normal(0, 0.01, shape).astype(np.float16)
    write_gguf(path, {"general.type": "adapter", "adapter.type": "lora"}, tensors)


class Python:
    def __init__(self, stack, model, adapter):
        self.model = stack.enter_context(ingle.load(model, adapters={"tuned": adapter}))
        self.encoder = stack.enter_context(ingle.load(ENCODER))
        self.chat, self.embed, self.tokenize = self.model.chat, self.encoder.embed, self.model.tokenizer.encode

    def converse(self, turns, **options):
        self.session = self.model.session(**options)
        for turn in turns:
            self.session.chat(turn)

    def save_and_restore(self, path):
        self.session.save(path)
        self.session.restore(path)


class C:
    """The library joins this interpreter, and is called as any host would call it."""

    def __init__(self, stack, model, adapter):
        build(adapter.parent)
        self.library = ctypes.CDLL(adapter.parent / "libingle.so")
        self.library.ingle_last_error.restype = ctypes.c_char_p
        self.model, self.encoder = self.make("model_create"), self.make("model_create")
        self.call("model_load", self.model, {"source": str(model), "adapters": {"tuned": str(adapter)}})
        self.call("model_load", self.encoder, {"source": ENCODER})
        for handle in (self.model, self.encoder):
            stack.callback(self.call, "model_destroy", handle)

    def call(self, name, *arguments):
        encoded = (json.dumps(one).encode() if isinstance(one, dict) else one for one in arguments)
        if getattr(self.library, f"ingle_{name}")(*encoded):
            raise SystemExit(self.library.ingle_last_error().decode())

    def make(self, name, *arguments):
        handle = ctypes.c_void_p()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle

    def ask(self, name, *arguments):
        self.call("result_free", self.make(name, *arguments))

    def chat(self, text, **options):
        self.ask("chat", self.model, {"messages": text} | options, None, None, None)

    def embed(self, texts):
        self.ask("embed", self.encoder, {"texts": texts})

    def tokenize(self, text):
        self.ask("tokenize", self.model, text.encode(), ctypes.c_size_t(len(text)), None)

    def converse(self, turns, **options):
        self.session = self.make("session_start", self.model, options)
        for turn in turns:
            self.ask("session_chat", self.session, {"messages": turn}, None, None, None)

    def save_and_restore(self, path):
        self.call("session_save", self.session, bytes(path))
        self.call("session_restore", self.session, bytes(path))


class Http:
    def __init__(self, stack, model, adapter):
        urls = [
            stack.enter_context(server)[1]
            for server in (ingle_serve(model, "--adapter", f"tuned={adapter}"), ingle_serve(ENCODER))
        ]
        self.model, self.encoder = (httpx.Client(base_url=url, timeout=600, trust_env=False) for url in urls)

    def chat(self, text, history=(), **body):
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if "schema" in body:
            schema = {"name": "answer", "schema": body.pop("schema")}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        messages = [*history, {"role": "user", "content": text}]
        reply = self.model.post("/v1/chat/completions", json={"messages": messages} | body).raise_for_status()
        return [*messages, reply.json()["choices"][0]["message"]]

    def embed(self, texts):
        self.encoder.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()

    def tokenize(self, text):
        self.model.post("/tokenize", json={"content": text}).raise_for_status()

    def converse(self, turns, **options):
        history = []
        for turn in turns:
            history = self.chat(turn, history, **options)


class CommandLine:
    def __init__(self, stack, model, adapter):
        self.model, self.adapter = model, adapter

    def run(self, command, text, *flags):
        arguments = [sys.executable, "-m", "ingle", command, self.model, *flags]
        subprocess.run(arguments, input=text, text=True, stdout=subprocess.DEVNULL, check=True)

    def chat(self, text, **options):
        (path := self.adapter.with_name("options.json")).write_text(json.dumps(options))
        adapters = ["--adapter", f"tuned={self.adapter}"] * ("lora" in options)
        self.run("run", text, "--json", "--options", path, *adapters)

    def tokenize(self, text):
        self.run("tokenize", text)


def features(scale, seed, folder):
    """For each: the method of an interface, its argument and its options."""
    reply = {"max_tokens": 16 * scale, "ignore_eos": True, "seed": seed}
    tools = [{"type": "function", "function": tool(f"record_{seed}_{i}")} for i in range(4 * scale)]
    cities = {f"city_{seed}_{i}": CITY for i in range(scale)}
    schema = {"type": "object", "properties": cities, "required": list(cities), "additionalProperties": False}
    calling = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": seed}
    return {
        "chat": ("chat", prose(100 * scale, seed), reply),
        "LoRA": ("chat", prose(100 * scale, seed), reply | {"lora": {"tuned": 1.0}}),
        "tools": ("chat", "Record Paris.", calling),
        "schema": ("chat", "Describe some cities.", {"schema": schema, "seed": seed, "max_tokens": 100 * scale}),
        "n": ("chat", prose(10, seed), reply | {"n": 4 * scale, "max_tokens": 16}),
        "logprobs": ("chat", prose(11, seed), reply | {"logprobs": 20}),
        "penalties": ("chat", prose(12, seed), reply | PENALTIES),
        "session": ("converse", [prose(50, (seed, scale, i)) for i in range(2 * scale)], reply | {"max_tokens": 8}),
        "save and restore": ("save_and_restore", folder / "session", {}),
        "embeddings": ("embed", [prose(40, (seed, i)) for i in range(32 * scale)], {}),
        "tokenizing": ("tokenize", prose(20_000 * scale, seed), {}),
    }


def seconds(interface, method, argument, options):
    if not hasattr(interface, method):
        return np.nan
    return timeit.timeit(partial(getattr(interface, method), argument, **options), number=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    model = args.models / "smollm2-135m-Q8_0.gguf"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_adapter(adapter := folder / "adapter.gguf", model)
        interfaces = [kind(stack, model, adapter) for kind in (Python, C, Http, CommandLine)]
        print(f"{'seconds':22}", *(f"{type(interface).__name__:>11}" for interface in interfaces))
        for scale in (1, 10):
            rounds = [features(scale, seed, folder) for seed in range(args.rounds)]
            for name in rounds[0]:
                best = np.min([[seconds(one, *cases[name]) for one in interfaces] for cases in rounds], axis=0)
                print(f"{name:17} {scale:3}x", *(f"{time:11.3f}".replace("nan", "  -") for time in best), flush=True)
        for size in ("135M", "360M"):
            command = ["convert", f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder / f"{size}.gguf"]
            convert = partial(subprocess.run, [sys.executable, "-m", "ingle", *command], check=True)
            print(f"{f'converting {size}':58} {timeit.timeit(convert, number=1):11.3f}")


if __name__ == "__main__":
    main()
