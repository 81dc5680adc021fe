"""The token worker and the tokenizer, beside llama.cpp's tokenizer on the same file and text."""

import argparse
import ast
import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from ingle.text.tokenizer import Tokenizer

PROSE_BYTES = 1_000_000
REQUESTS = 50_000
WORKER = [sys.executable, "-c", "from ingle.cli.main import main; raise SystemExit(main())", "token-worker"]


def prose():
    """Python's manual and the standard library's docstrings: English that every installation has."""
    passages = dict.fromkeys(passage for text in topics.values() for passage in text.split("\n\n"))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                passages[ast.get_docstring(node) or ""] = None
    return "\n".join(" ".join(passage.split()) for passage in passages).encode()[:PROSE_BYTES].decode(errors="ignore")


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def frame(text):
    return json.dumps({"id": 1, "op": "count", "text": text}, ensure_ascii=False).encode() + b"\n"


def fresh_worker_run(model, text):
    """Each run has its own process, so no word of the text has been seen before."""
    start = time.perf_counter()
    with subprocess.Popen([*WORKER, "--model", model, "--context", "262144"], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        ready = time.perf_counter() - start

        def count(part):
            worker.stdin.write(frame(part))
            worker.stdin.flush()
            return json.loads(worker.stdout.readline())["prompt_token_count"]

        counting, tokens = timed(lambda: sum(map(count, halves(text))))
        memory = psutil.Process(worker.pid).memory_info().rss
        short = b"".join(frame(text[at * 17 : at * 17 + 60]) for at in range(REQUESTS))
        pipelined, (answers, _) = timed(lambda: worker.communicate(short))
    assert answers.count(b'"count"') == REQUESTS
    return ready, counting, pipelined, memory, tokens


def halves(text):
    """With a small vocabulary the whole text is more tokens than the protocol's largest context."""
    return text[: len(text) // 2], text[len(text) // 2 :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder; its binding is in ../source")
    parser.add_argument("files", nargs="*", default=["smollm2-135m-Q8_0.gguf", "qwen3-1.7b-shape-Q4_K_M.gguf"])
    args = parser.parse_args()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(args.peer)
    sys.path.append(str(args.peer.parent / "source"))
    from llama_cpp import Llama

    text = prose()
    for model in (args.models / name for name in args.files):
        with model.open("rb") as stream:
            hashing, _ = timed(lambda: hashlib.file_digest(stream, "sha256"))
        loading, tokenizer = timed(lambda model=model: Tokenizer.load(model))
        runs = [fresh_worker_run(model, text) for _ in range(3)]
        ready, counting, pipelined, memory, tokens = map(min, zip(*runs, strict=True))
        peer = Llama(str(model), vocab_only=True, verbose=False)
        peer_runs = [
            timed(lambda peer=peer: [peer.tokenize(h.encode(), False) for h in halves(text)]) for _ in range(3)
        ]
        peer_counting, peer_ids = min(peer_runs)
        assert sum(map(len, peer_ids)) == tokens
        print(f"{model.name}: {tokenizer.vocab_size} tokens in the vocabulary")
        print(f"  Tokenizer.load      {loading * 1000:.0f} ms")
        print(f"  worker ready        {ready:.2f} s, of which hashing {hashing:.2f} s")
        print(f"  worker memory       {memory / 1e6:.0f} MB")
        print(f"  short requests      {REQUESTS / pipelined:.0f} a second")
        print(
            f"  {len(text.encode()) / 1e6:.2f} MB of prose    {counting * 1000:.0f} ms, "
            f"llama.cpp {peer_counting * 1000:.0f} ms, ratio {peer_counting / counting:.2f}"
        )


if __name__ == "__main__":
    main()
