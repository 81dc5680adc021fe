import io
import json
import logging
import signal
import subprocess

import pytest

from ingle.cli.terminal import Printer
from tests import parrot
from tests.parrot import INGLE, call_text


@pytest.fixture
def run(ingle_command, parrot_path):
    return lambda *flags, **input: ingle_command("run", parrot_path, "--backend", "parrot", *flags, **input)


def test_a_real_model_answers(ingle_command, smollm_path):
    flags = ["--temperature", "0", "--max-tokens", "16", "--threads", "1"]
    status, out, _ = ingle_command("run", smollm_path, "What is the capital of France?", *flags)
    assert (status, "Paris" in out) == (0, True)


def test_only_the_answer_goes_to_stdout(run):
    status, out, err = run("<think>Hm.</think>Yes.", "--stats")
    assert (status, out) == (0, "Yes.\n")
    assert err.startswith("Hm.\nprompt: 41 tokens")


@pytest.mark.parametrize("more", [[], ["--json"]])
def test_a_constrained_answer_that_is_cut_off_fails(run, tmp_path, more):
    (schema := tmp_path / "schema.json").write_text('{"type": "array"}')
    assert run("[1, 2, 3]", "--schema", schema, *more)[0] == 0
    for flags in (["--schema", schema], ["--regex", ".*"]):
        status, _, err = run("[1, 2, 3]", *flags, "--max-tokens", "4", *more)
        assert (status, "incomplete" in err, "--max-tokens" in err) == (1, True, True)
    assert run("[1, 2, 3]", "--max-tokens", "4", *more)[0] == 0


def test_piped_input_is_appended(run):
    assert run("Sum up:", stdin=b"a\r\nb \r\n\r\n")[1] == "Sum up:\n\na\nb\n"
    assert run(stdin=b"alone")[1] == "alone\n"


def test_control_characters_are_spelled_out_but_exact_in_json(run):
    text = "a\x1b[2J\x9b\x07\rb\tc"
    _, out, err = run(f"<think>\x1b]0;x</think>{text}")
    assert (out, err) == ("a\\x1b[2J\\x9b\\x07\\x0db\tc\n", "\\x1b]0;x\n")
    out = run(text, "--json")[1]
    assert out.strip().isprintable()
    assert json.loads(out)["text"] == text


def test_a_line_end_split_between_pieces_survives():
    printer = Printer(file := io.StringIO())
    for piece in ("a\r", "\nb\r", "c"):
        printer.add(piece)
    assert file.getvalue() == "a\r\nb\\x0dc"


def test_options_come_from_a_file_and_flags(run, tmp_path):
    (options := tmp_path / "options.json").write_text('{"max_tokens": 2, "n": 2}')
    reply = json.loads(run("abcdef", "--options", options, "--max-tokens", 3, "--json")[1])
    assert [choice["text"] for choice in reply["choices"]] == ["abc", "abc"]
    assert run("ab--c[1]", "--stop", "[1]")[1] == "ab--c\n"
    assert run("a", "--raw", "--max-tokens", 2, "--logit-bias", "121=100")[1] == "yy\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("flag", "content", "expected"),
    [
        ("--prompt-file", "é\n\0b", "é\n\\x00b\n"),
        ("--messages", '[\n{"role": "user", "content": "é"}\n]\n', "é\n"),
        ("--messages", '{"messages": [{"role": "user", "content": "é"}]}', "é\n"),
        ("--messages", '{"role": "system", "content": "a"}\n\n{"role": "user", "content": "é"}\n', "é\n"),
        ("--schema", '{\n"const": "é"\n}\n', '"é"\n'),
        ("--grammar", '# a comment\nroot ::= "é" rest\n\nrest ::= "!"\n', "é!\n"),
    ],
)
def test_files_as_they_are_saved(run, tmp_path, encoding, flag, content, expected):
    (path := tmp_path / "file").write_bytes(content.replace("\n", "\r\n").encode(encoding))
    prompt = [expected[:-2] + "???"] if flag in ("--schema", "--grammar") else []
    assert run(*prompt, flag, path, "--max-tokens", 20) == (0, expected, "")


def test_calls_are_printed_as_json(run, tmp_path):
    (tools := tmp_path / "tools.json").write_text('[{"name": "ls", "parameters": {"type": "object"}}]')
    call = json.loads(run(call_text("ls", '{"dir": "src"}'), "--tools", tools)[1])
    assert (call["name"], call["arguments"]) == ("ls", {"dir": "src"})


@pytest.mark.parametrize(
    ("flags", "status", "named"),
    [
        ([""], 1, "empty"),
        (["a" * 100, "--context-length", 64], 1, "64"),
        (["a", "--temperature", -1], 1, "temperature"),
        (["a", "--top-k", "many"], 2, "--top-k"),
        (["a", "--max-tokens", "1.5"], 2, "--max-tokens"),
        (["a", "--cache-bytes", "lots"], 2, "500MB"),
        (["a", "--colour"], 2, "--colour"),
        (["what", "is", "it"], 2, "is it; put quotes"),
        (["a", "--n", 2], 1, "--json"),
        (["a", "--lora", "style"], 1, "NAME=SCALE"),
        (["a", "--schema", "absent\x1b.json"], 1, "absent\\x1b.json: No such file"),
        (["a", "--schema", __file__], 1, "not valid JSON"),
        (["a", "--raw", "--system", "b"], 1, "--raw"),
    ],
)
def test_an_error_is_one_line(run, flags, status, named):
    result, out, err = run(*flags)
    assert (result, out, err.count("\n")) == (status, "", 1)
    assert named in err


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [("--schema", "null", "must hold"), ("--grammar", "\r\n", "is empty"), ("--chat-template", "", "is empty")],
)
def test_a_file_that_says_nothing_is_refused(run, tmp_path, flag, content, cause):
    (path := tmp_path / "file").write_text(content)
    status, out, err = run("a", flag, path)
    assert (status, out, f"{path} {cause}" in err) == (1, "", True)


def test_text_in_another_encoding_is_refused(run):
    assert "standard input is not UTF-8 text (line 2)" in run(stdin=b"a\ncaf\xe9")[2]


def test_compiling_is_announced(run, monkeypatch):
    def load(file, settings):
        logging.getLogger("ingle.jit").info("compiling")
        logging.getLogger("ingle.engine").info("a detail")
        return parrot.Backend(settings)

    monkeypatch.delenv("INGLE_LOG_LEVEL", raising=False)
    monkeypatch.setattr(parrot, "load", load)
    assert run("a") == (0, "a\n", "ingle: compiling\n")


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("close", 141)])
def test_an_interrupt_or_a_closed_pipe_ends_it_quietly(parrot_path, ending, status):
    command = [INGLE, "run", parrot_path, "a", "--raw", "--backend", "parrot"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"x"
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (status, b"")
