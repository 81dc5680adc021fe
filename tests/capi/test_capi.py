"""Builds the library, and runs the C programs beside this file and the examples against it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import ingle
from ingle.base.storage import cache_dir
from ingle.capi.build import _compile_command, build
from ingle.capi.library import Library
from ingle.capi.status import ABI_VERSION, Status
from tests.backends import tiny_files

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
HEADER = (Path(ingle.__file__).parent / "capi" / "ingle.h").read_text()


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    try:
        _compile_command()
    except ingle.Error as lack:
        pytest.skip(str(lack))
    folder = tmp_path_factory.mktemp("capi") / "a folder"
    build(folder)
    return folder / "libingle.so"


@pytest.fixture(scope="module")
def real(smollm_path):
    return json.dumps({"source": str(smollm_path), "threads": 1, "context_length": 2048})


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tiny_files.write_model(tmp_path_factory.mktemp("capi") / "modèle.gguf", "llama")
    return json.dumps({"source": str(path), "threads": 1, "chat_template": "chatml"})


@pytest.fixture
def run(tmp_path):
    """Runs a program with nothing in its environment that could lead it to Python. It must not write to stderr."""

    def run(*command, **variables):
        environment = {"INGLE_CACHE_DIR": str(cache_dir())} | variables
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def program(library, tmp_path):
    def compile_c(source, linked=True):
        needs("pkg-config")
        asked = ["pkg-config", "--cflags", *["--libs"] * linked, "ingle"]
        flags = subprocess.check_output(asked, text=True, env=os.environ | {"PKG_CONFIG_PATH": str(library.parent)})
        strict = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread"]
        subprocess.check_call(["cc", *strict, source, *shlex.split(flags), "-ldl", "-o", tmp_path / "program"])
        return tmp_path / "program"

    return compile_c


def test_the_header_and_the_python_side_agree():
    statuses = re.findall(r"INGLE_(\w+) = (\d+)", HEADER[: HEADER.index("} ingle_status")])
    assert {name: int(value) for name, value in statuses} == Status.__members__
    assert f"#define INGLE_ABI_VERSION {ABI_VERSION}\n" in HEADER
    errors = [getattr(ingle, name) for name in ingle.__all__ if name.endswith("Error") and name != "Error"]
    assert {error.code.upper() for error in errors} <= Status.__members__.keys()
    with pytest.raises(ImportError, match="capi build"):
        Library(ABI_VERSION + 1, False)


def test_the_misuse_test_calls_every_function():
    functions = set(re.findall(r"\b(ingle_\w+)\(", HEADER))
    assert functions - set(re.findall(r"\b(ingle_\w+)\(", (HERE / "misuse.c").read_text())) == {"ingle_log_silence"}


@pytest.mark.parametrize("name", ["features", "misuse", "threads"])
def test_c_program(program, run, real, name):
    assert run(program(HERE / f"{name}.c"), real) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(program, run, tiny):
    assert run(program(HERE / "memory.c"), tiny) == ""


def test_a_private_load_leaves_the_host_as_it_was(program, run, tiny, library):
    inside = f"import sys, warnings; assert sys.executable == {sys.executable!r}; warnings.warn('for no one')"
    guest = program(HERE / "guest.c", linked=False)
    assert run(guest, tiny, library, inside, LC_ALL="C.UTF-8", PYTHONHOME="/absent") == ""


@pytest.mark.parametrize(("removed", "cause"), [(False, "No module named 'ingle'"), (True, "there is no Python at")])
def test_a_failed_start_is_a_status(program, run, tiny, tmp_path, monkeypatch, removed, cause):
    venv.create(tmp_path / "empty", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "empty/bin/python"))
    build(tmp_path)
    if removed:
        shutil.rmtree(tmp_path / "empty")
    output = run(program(HERE / "guest.c", linked=False), tiny, tmp_path / "libingle.so", "")
    assert output.startswith(f"{Status.RUNTIME_UNAVAILABLE:d} ")
    assert cause in output


def test_it_joins_a_running_python(run, tiny, library):
    host = """
import ctypes, os, signal, sys, threading, time
library, model, result = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
assert library.ingle_model_create(ctypes.byref(model)) == 0 and "ingle" in sys.modules
assert library.ingle_model_load(model, sys.argv[2].encode()) == 0
assert sys.unraisablehook is sys.__unraisablehook__
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    while True:
        library.ingle_complete(model, b'{"prompt": "a", "ignore_eos": true}', None, None, None, ctypes.byref(result))
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run(sys.executable, "-c", host, library, tiny) == "interrupted\n"


def test_the_c_example(program, run, real):
    assert re.search(r"Paris.*\n.*Rome", run(program(EXAMPLES / "c/chat.c"), real), re.DOTALL)


def test_the_example_in_the_docs(program, run, smollm_path, tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (HERE.parents[1] / "docs/c-abi.md").read_text(), re.DOTALL)
    (tmp_path / "first.c").write_text(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(smollm_path)))
    assert json.loads(run(program(tmp_path / "first.c")))["usage"]["completion_tokens"] > 0


def test_the_ruby_example(run, library, smollm_path):
    needs("ruby")
    answer = run(
        shutil.which("ruby"), EXAMPLES / "ruby/chat.rb", library, smollm_path, "What is the capital of France?"
    )
    assert re.search(r"Paris.*\(\d+ tokens, \w+\)", answer, re.DOTALL)


def test_what_the_build_lacks_is_named(library, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent-compiler")
    with pytest.raises(ingle.Error, match="needs a C compiler"):
        build(tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    with pytest.raises(ingle.Error, match=r"Python\.h"):
        build(tmp_path)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "0.0" if name == "LDVERSION" else tmp_path)
    with pytest.raises(ingle.Error, match="--enable-shared"):
        build(tmp_path)
    assert not list(tmp_path.iterdir())
