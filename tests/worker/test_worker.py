"""Every rule of the protocol, against the real process."""

import hashlib
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gguf.files import bpe_keys, write_gguf

HELLO, BOS, END, TOOL, VOCAB_SIZE = 259, 260, 261, 262, 263
INVALID = b'{"type":"error","id":null,"code":"invalid_request"}\n'
REJECTED = b'{"type":"error","id":1,"code":"rejected_input"}\n'
COUNT = b'{"id":1,"op":"count","text":"hello"}'
COUNTED = b'{"type":"count","id":1,"prompt_token_count":1}\n'
RECORD = re.compile(
    rb'\{"type":(?:"error","id":null,"code":"invalid_request"|"error","id":\d+,"code":"rejected_input"'
    rb'|"count","id":\d+,"prompt_token_count":\d+|"encoded","id":\d+,"prompt_token_count":\d+,"token_ids":\[[\d,]*\])\}\n'
)
ENTRY = "from ingle.cli.main import main; raise SystemExit(main())"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    keys = bpe_keys(bos_token_id=BOS, eos_token_id=END, add_bos_token=True, add_eos_token=True)
    path = tmp_path_factory.mktemp("worker") / "model.gguf"
    return write_gguf(path, keys | {"llama.context_length": 512}, {"weights": np.ones(1 << 16, "f4")})


def command(model, flags="", entry=ENTRY):
    return [sys.executable, "-c", entry, "token-worker", "--model", str(model), *flags.split()]


@contextmanager
def started(model, flags=""):
    pipe = subprocess.PIPE
    with subprocess.Popen(command(model, flags), stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as process:
        try:
            process.ready = process.stdout.readline()  # before any input is sent
            yield process
        finally:
            process.kill()


def ask(process, frame):
    process.stdin.write(frame + b"\n")
    return process.stdout.readline()


def request(operation, payload, number=1):
    key = "text" if isinstance(payload, str) else "token_ids"
    return json.dumps({"id": number, "op": operation, key: payload}).encode()


def ids_of(process, payload):
    return json.loads(ask(process, request("encode" if isinstance(payload, str) else "encode_tokens", payload)))[
        "token_ids"
    ]


@pytest.fixture(scope="module")
def worker(model):
    with started(model, "--context 24 --reserved-output-tokens 4") as process:
        yield process


def test_the_ready_line_with_all_nine_flags_and_a_clean_exit_on_empty_input(model):
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    flags = (
        f"--bytes {model.stat().st_size} --sha256 {digest.upper()} --memory-bytes 8192 --context 262144 "
        "--reserved-output-tokens 256 --special-input parse --insert-special model --max-frame-bytes 1048576"
    )
    result = subprocess.run(command(model, flags), input=b"", capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.decode() == (
        f'{{"type":"ready","protocol":"bonsai-token-worker-v1","model_sha256":"{digest}","vocab_size":263,"context":262144,'
        '"reserved_output_tokens":256,"max_frame_bytes":1048576,"special_input":"parse","insert_special":"model"}\n'
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--bytes 5",
        f"--sha256 {'0' * 64}",
        "--sha256 abc",
        "--memory-bytes 100",
        "--context 0",
        "--context 262145",
        "--context 1.5",
        "--context 8 --reserved-output-tokens 8",
        "--reserved-output-tokens -1",
        "--special-input all",
        "--insert-special yes",
        "--max-frame-bytes 0",
        "--max-frame-bytes 1048577",
    ],
)
def test_a_bad_flag_exits_with_nothing_on_stdout(model, flags):
    result = subprocess.run(command(model, flags), input=COUNT + b"\n", capture_output=True)
    assert result.returncode != 0
    assert result.stdout == b""
    assert b"Traceback" not in result.stderr


def test_the_four_operations(worker):
    encoded = b'{"type":"encoded","id":1,"prompt_token_count":2,"token_ids":[259,33]}\n'
    assert ask(worker, request("encode", "hello!")) == ask(worker, request("encode_tokens", [259, 33])) == encoded
    assert ask(worker, request("count", "hello")) == ask(worker, request("count_tokens", [7])) == COUNTED
    assert ask(worker, b' { "text":"hell\\u006f", "op":"count", "\\u0069d":1 }\r') == COUNTED
    for number in (0, 2**64 - 1):
        assert json.loads(ask(worker, request("count", "", number))) == {
            "type": "count",
            "id": number,
            "prompt_token_count": 0,
        }
    assert ids_of(worker, "") == ids_of(worker, []) == []


def test_literal_text_is_neither_parsed_nor_normalised(worker):
    for text in ("<s><tool>", "\ufeffe\u0301\0\r\n🌵"):
        assert ids_of(worker, text) == list(text.encode())


@pytest.mark.parametrize(
    "frame",
    [
        *(b"", b" ", b"\r", b"null", b"[]", b"{}", b"{", COUNT + b"x", COUNT * 2, b"\xef\xbb\xbf" + COUNT),
        b'[["id",1],["op","count"],["text",""]]',
        pytest.param(b"[" * 200_000, id="deep"),
        pytest.param(COUNT.replace(b"1", b"1" * 200_000), id="long number"),
        *(COUNT.replace(b"1", n) for n in b'-1 -0 1.0 1e0 01 true null "1" NaN [1] 18446744073709551616'.split()),
        *(COUNT.replace(b'"count"', op) for op in b'"Count" "count_tokens" 1 [] {} null'.split()),
        *(COUNT.replace(b'"hello"', text) for text in (b"1", b"null", b"[1]", b'"\\ud800"', b'"\\udc00\\ud800"')),
        *(COUNT.replace(b"hello", text) for text in (b"\xff", b"\xed\xa0\x80", b"\xc0\x80", b"\t", b"\0")),
        *(COUNT.replace(b"}", more) for more in (b',"id":1}', b',"x":1}', b',"token_ids":[]}', b",}")),
        b'{"id":1,"op":"count"}',
        b'{"id":1,"id":1,"op":"count"}',
        b'{"op":"count","text":""}',
        *(b'{"id":1,"op":"count_tokens","token_ids":%b}' % ids for ids in b'"" {} 1 [true] [1.0] ["1"] [[1]]'.split()),
        *(request("encode_tokens", [VOCAB_SIZE, token]) for token in (-1, 2**32)),
    ],
)
def test_an_invalid_request_is_answered_and_the_worker_goes_on(worker, frame):
    assert ask(worker, frame) == INVALID
    assert ask(worker, COUNT) == COUNTED


@pytest.mark.parametrize("operation", ["count", "encode"])
def test_the_limit_is_allowed_and_more_is_rejected(worker, operation):
    for suffix, one in (("", "x"), ("_tokens", [VOCAB_SIZE - 1])):
        assert ask(worker, request(operation + suffix, one * 21)) == REJECTED
        assert json.loads(ask(worker, request(operation + suffix, one * 20)))["prompt_token_count"] == 20
    for token in (VOCAB_SIZE, 2**32 - 1):
        assert ask(worker, request(f"{operation}_tokens", [token])) == REJECTED


def test_parsing_and_inserting_apply_to_text_only(model):
    with started(model, "--context 5 --special-input parse --insert-special model") as process:
        assert ids_of(process, "<s>hello<tool>") == [BOS, BOS, HELLO, TOOL, END]
        assert ids_of(process, "") == [BOS, END]
        assert ask(process, request("count", "abcd")) == REJECTED
        assert ids_of(process, [3, 2, END, 2, 1]) == [3, 2, END, 2, 1]


def test_a_frame_over_the_bound_ends_the_process_without_waiting_for_the_rest(model):
    with started(model, f"--max-frame-bytes {len(COUNT)}") as process:
        assert ask(process, COUNT) == COUNTED
        process.stdin.write(COUNT + b"\r")
        assert process.wait(30) != 0
        assert process.stdout.read() + process.stderr.read() == b""


def test_pipelined_requests_are_answered_in_order_and_an_unterminated_last_one_is_invalid(model):
    frames = [request("count", "x" * (i % 9), i % 100) for i in range(3000)]
    result = subprocess.run(command(model), input=b"\n".join([*frames, COUNT]), capture_output=True)
    ready, *answers, last = result.stdout.splitlines(keepends=True)
    assert (result.returncode, result.stderr, last, json.loads(ready)["context"]) == (0, b"", INVALID, 512)
    assert [tuple(json.loads(line).values())[1:] for line in answers] == [(i % 100, i % 9) for i in range(3000)]


def test_a_closed_output_ends_the_process_quietly(model):
    with started(model) as process:
        process.stdout.close()
        process.stdin.write(COUNT + b"\n")
        assert process.wait(30) != 0
        assert process.stderr.read() == b""


def test_it_holds_no_file_and_loads_no_compiler(model, worker):
    process = psutil.Process(worker.pid)
    assert str(model) not in [file.path for file in process.open_files()]
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    modules = subprocess.run(command(model, entry=report + ENTRY), input=b"", capture_output=True).stderr.split()
    assert b"ingle.worker.protocol" in modules
    assert not {b"numba", b"llvmlite", b"ingle.kernels"} & set(modules)


FRAGMENTS = b'{ } [ ] , : " \\ \\u d800 "id" "op" "text" "token_ids" "encode" 0 1 - . e 99999999999 true \xff'.split()
noise = st.lists(st.sampled_from([*FRAGMENTS, b"\n", b"\r"]) | st.binary(max_size=4), max_size=6).map(b"".join)
valid = st.builds(request, st.sampled_from(["count", "encode"]), st.text()) | st.builds(
    request, st.sampled_from(["count_tokens", "encode_tokens"]), st.lists(st.integers(0, 300))
)
mutated = st.builds(
    lambda frame, at, cut, new: frame[:at] + new + frame[at + cut :],
    valid,
    st.integers(0, 60),
    st.integers(0, 3),
    noise,
)


@settings(max_examples=500)
@given(st.binary() | noise | valid | mutated)
def test_any_bytes_give_one_specified_record_a_line(worker, data):
    for frame in data.split(b"\n"):
        assert RECORD.fullmatch(ask(worker, frame))
    assert ask(worker, COUNT) == COUNTED


@pytest.mark.parametrize("operation", ["count", "encode"])
def test_text_that_the_vocabulary_cannot_spell_is_rejected(smollm_path, operation):
    with started(smollm_path) as process:
        assert ask(process, request(operation, "a\x04")) == REJECTED
        assert ask(process, COUNT) == COUNTED
