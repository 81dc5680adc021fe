import json
import socket
import subprocess
import sys

import pytest

COMMANDS = ["run", "serve", "batch", "info", "tokenize", "convert", "bench", "token-worker", "capi build"]


def test_help_imports_nothing_heavy():
    code = "import sys; from ingle.cli.main import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(command.split()[0] in done.stdout for command in COMMANDS)
    assert not {"numpy", "pydantic", "starlette", "prompt_toolkit", "ingle.api.model"} & set(done.stderr.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(ingle_command, command):
    status, out, _ = ingle_command(*command.split(), "--help")
    assert (status, f"Usage: ingle {command}" in out) == (0, True)


def test_an_unknown_command_is_one_line(ingle_command):
    status, _, err = ingle_command("rum")
    assert (status, err.count("\n"), "run" in err) == (2, 1, True)


@pytest.mark.parametrize("command", [["info"], ["tokenize"], ["run"], ["serve"]])
@pytest.mark.parametrize("content", [None, b"<html>", b"GGUF\x03\0\0\0"])
def test_a_bad_model_file_is_one_line(ingle_command, tmp_path, command, content):
    if content:
        (tmp_path / "bad.gguf").write_bytes(content)
    status, out, err = ingle_command(*command, tmp_path / "bad.gguf", stdin=b"a")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "bad.gguf" in err
    assert "unexpected" not in err


def test_info(ingle_command, parrot_path):
    facts = json.loads(ingle_command("info", parrot_path, "--backend", "parrot", "--cache-bytes", "2KiB", "--json")[1])
    assert (facts["architecture"], facts["cache_bytes"]) == ("parrot", 2048)
    assert "yes: parrot backend" in ingle_command("info", parrot_path, "--backend", "parrot")[1]
    status, out, _ = ingle_command("info", parrot_path, "--backend", "native")
    assert (status, "runs here      no: " in out) == (0, True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["a<|im_end|>"], "[97, 257]\n"),
        (["a<|im_end|>", "--special", "none", "--count"], "11\n"),
        (["\x1bé", "--pieces"], "27\t\"\\u001b\"\n195\tb'\\xc3'\n169\tb'\\xa9'\n"),
        ([], "[98, 13, 10]\n"),
    ],
)
def test_tokenize(ingle_command, parrot_path, flags, expected):
    assert ingle_command("tokenize", parrot_path, *flags, stdin=b"\xef\xbb\xbfb\r\n") == (0, expected, "")


def test_convert_names_a_missing_checkpoint(ingle_command, tmp_path):
    status, _, err = ingle_command("convert", tmp_path, tmp_path / "out.gguf", "--type", "F16")
    assert (status, err.count("\n"), str(tmp_path) in err, list(tmp_path.iterdir())) == (1, 1, True, [])


def test_serving_beyond_loopback_needs_a_key(ingle_command, parrot_path):
    status, _, err = ingle_command("serve", parrot_path, "--backend", "absent", "--host", "0.0.0.0")
    assert (status, "INGLE_API_KEY" in err) == (1, True)


def test_a_port_in_use_is_one_line(ingle_command, parrot_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = ingle_command("serve", parrot_path, "--backend", "parrot", "--port", taken.getsockname()[1])
    assert (status, err.count("\n"), "already in use" in err) == (1, 1, True)


def test_tokenize_leaves_bytes_out_only_on_request(ingle_command, smollm_path):
    status, out, err = ingle_command("tokenize", smollm_path, "a\x04")
    assert (status != 0, out, "U+0004" in err) == (True, "", True)
    assert ingle_command("tokenize", smollm_path, "a\x04", "--lossy", "--count") == (0, "1\n", "")
