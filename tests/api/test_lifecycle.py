import gc
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ingle
from ingle import State
from ingle.backends import machine, registry
from tests.scripted import Scripted, write_file


def test_states_and_repeated_transitions(load):
    backend = Scripted()
    model = load(backend, make=ingle.Model)
    with pytest.raises(ingle.StateError, match="warm"):
        model.activate()
    steps = [
        ("deactivate", 0),
        ("warm", 1),
        ("activate", 2),
        ("warm", 2),
        ("deactivate", 1),
        ("activate", 2),
        ("unload", 0),
    ]
    for method, state in steps:
        for _ in range(2):
            getattr(model, method)()
            assert (model.state, backend.loaded, backend.active) == (state, state >= 1, state == 2)
        if state != State.ACTIVE:
            for call in (model.chat, model.complete, model.logits, model.embed):
                with pytest.raises(ingle.StateError, match="not active"):
                    call("x")


def test_info_needs_no_weights(load):
    backend = Scripted()
    info = load(backend, make=ingle.Model, cache_bytes=500).info
    assert not backend.loaded
    facts = json.loads(json.dumps(info.to_dict()))
    expected = {"architecture": "scripted", "tensor_types": {"F32": 1}, "parameters": 64, "context_length": 500}
    assert facts.items() >= (expected | {"memory_bytes": 1500, "problem": None}).items()


def test_a_model_that_cannot_run_still_describes_itself_and_counts(load, monkeypatch):
    def refuse(*_):
        raise ingle.UnsupportedModelError("unknown architecture")

    monkeypatch.setattr(Scripted, "describe", refuse)
    model = load(make=ingle.Model)
    assert (model.info.problem, model.count_tokens("ab")) == ("unknown architecture", 2)
    with pytest.raises(ingle.UnsupportedModelError, match="unknown architecture"):
        model.warm()


@pytest.mark.parametrize(("available", "config"), [(999, {}), (5000, {"context_length": 10**7})])
def test_what_cannot_fit_is_refused_before_loading(load, monkeypatch, available, config):
    backend = Scripted()
    monkeypatch.setattr(machine, "physical_bytes", lambda *_: available)
    with pytest.raises(ingle.OutOfMemoryError, match="available"):
        load(backend, **config)
    assert not backend.loaded


def test_a_draft_model_needs_the_same_vocabulary(load, scripted_file, tmp_path):
    load()
    with pytest.raises(ingle.InvalidRequestError, match="vocabulary"):
        ingle.load(scripted_file, draft=write_file(tmp_path / "other.gguf", ["different"]))


def test_a_file_replaced_while_cold_is_read_afresh(load, tmp_path):
    model = load(path=write_file(tmp_path / "m.gguf"), make=ingle.Model)
    assert model.tokenizer.vocab_size == 262
    write_file(model.path, ["AL"])
    model.warm()
    assert model.tokenizer.vocab_size == 259


@pytest.mark.parametrize("method", ["deactivate", "unload"])
def test_leaving_cancels_running_and_waiting_requests(load, method):
    model = load()
    streams = [model.stream_complete([n]) for n in range(100)]
    getattr(model, method)()
    assert {stream.reply.finish_reason for stream in streams} == {"cancelled"}


def test_callers_racing_with_unload_get_a_reply_or_a_state_error(load):
    model, finished = load(), threading.Event()

    def call(seed):
        while not finished.wait(0.001):
            try:
                assert model.chat("hi", max_tokens=5, seed=seed).finish_reason in ("length", "cancelled")
                model.embed("hi")
            except ingle.StateError:
                pass

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, seed) for seed in range(4)]
        for _ in range(20):
            model.complete([1], max_tokens=5)
            model.unload()
            model.warm()
            model.activate()
        finished.set()
    assert [caller.exception() for caller in callers] == [None] * 4


def test_unloading_leaves_no_thread_and_old_streams_hold_no_weights(scripted_file, monkeypatch):
    backends = weakref.WeakSet()

    def load_fresh(_, file, settings):
        backends.add(backend := Scripted())
        return original(backend, file, settings)

    original = Scripted.load
    monkeypatch.setattr(Scripted, "load", load_fresh)
    monkeypatch.setattr(registry, "find", lambda _: Scripted())
    threads, streams = set(threading.enumerate()), []
    for _ in range(50):
        with ingle.load(scripted_file) as model:
            streams.append(model.stream_complete([1]))
    gc.collect()
    assert set(threading.enumerate()) <= threads  # those of earlier tests may end meanwhile
    assert not backends


def test_unloading_frees_the_tokenizer_even_after_a_constraint(load):
    model = load()
    tokenizer = weakref.ref(model.tokenizer)
    model.complete("x", regex="a+", max_tokens=2)
    model.unload()
    assert tokenizer() is None


def test_a_dropped_model_stops_its_thread_once_its_streams_are_gone(scripted_file, monkeypatch):
    monkeypatch.setattr(registry, "find", lambda _: Scripted())
    before = set(threading.enumerate())
    stream = ingle.load(scripted_file).stream_complete([1], max_tokens=20)
    (thread,) = set(threading.enumerate()) - before
    assert len(stream.reply.token_ids) == 20
    del stream
    thread.join(30)
    assert not thread.is_alive()


def run_python(script, path, **environment):
    opening = (
        "import os, sys, ingle\nfrom ingle.backends import registry\nfrom tests.scripted import Scripted\n"
        "registry.find = lambda _: Scripted()\nmodel = ingle.load(sys.argv[1])\n"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", opening + script, path]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, cwd=Path(__file__).parents[2], env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result


def test_the_interpreter_exits_quietly_with_streams_open(scripted_file):
    result = run_python("streams = [model.stream_complete([n]) for n in range(9)]; next(streams[0])", scripted_file)
    assert result.stdout + result.stderr == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_gets_a_clear_error_and_can_activate_again(scripted_file):
    script = """
import threading
from ingle.engine.sampler import Sampler
sample, sampling = Sampler.sample, threading.Barrier(2)
Sampler.sample = lambda *_: (sampling.wait(), sampling.wait())[0]  # forks while the engine holds the request's lock
stream = model.stream_complete([1])
sampling.wait()
Sampler.sample = sample
if os.fork() == 0:
    for call in (lambda: model.complete([1]), lambda: stream.reply, lambda: model.logits([1])):
        try:
            call()
        except ingle.StateError as error:
            print("forked" in str(error))
    stream.cancel()
    model.deactivate()
    model.activate()
    print(model.complete([1], max_tokens=2).finish_reason)
else:
    sampling.wait()
    sys.exit(os.wait()[1])
"""
    result = run_python(script, scripted_file)
    assert (result.stdout.split(), result.stderr) == (["True", "True", "True", "length"], "")


def test_the_environment_sets_the_log_level_and_prompts_stay_out(scripted_file):
    log = run_python("model.complete('secret', max_tokens=1)", scripted_file, INGLE_LOG_LEVEL="debug").stderr
    assert "INFO ingle: loaded" in log
    assert "secret" not in log


def test_importing_loads_nothing_heavy():
    script = "import sys, ingle; print([name for name in sys.modules if name.startswith(('numpy', 'ingle.'))])"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.strip() == "['ingle.base', 'ingle.base.errors']"
    assert all(hasattr(ingle, name) for name in ingle.__all__)


def test_the_log_goes_to_one_file_or_nowhere(tmp_path, monkeypatch, capsys):
    logger, path = logging.getLogger("ingle"), tmp_path / "log"
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    try:
        ingle.configure_logging("info", path)
        logger.info("one")
        ingle.configure_logging(file=path)
        with pytest.raises(ingle.StateError, match="already"):
            ingle.configure_logging(file=tmp_path / "other")
        with pytest.raises(ingle.InvalidRequestError, match="level"):
            ingle.configure_logging("loud")
        logger.info("two")
        ingle.configure_logging(silent=True)
        logger.error("three")
    finally:
        logger.setLevel(logging.NOTSET)
    assert [line.split()[-1] for line in path.read_text().splitlines()] == ["one", "two"]
    assert capsys.readouterr().err == ""
