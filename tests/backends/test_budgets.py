"""Several models' caches, on a machine whose available memory is fixed."""

import os
import subprocess
import sys
import weakref
from contextlib import ExitStack

import pytest

import ingle
from ingle.backends import budgets, machine
from tests.models.random_files import write_model

MEMORY = 1 << 30


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "physical_bytes", lambda *_: MEMORY)
    path = write_model(tmp_path / "model.gguf", "qwen3")
    with ExitStack() as stack:
        monkeypatch.setattr(budgets, "_active", weakref.WeakSet())  # without other tests' models
        yield lambda **config: stack.enter_context(ingle.load(path, threads=1, **config))


def test_default_budgets_share_half_the_memory_and_come_back(load):
    models = [load() for _ in range(3)]
    assert [model.info.cache_bytes for model in models] == pytest.approx([MEMORY / 6] * 3, rel=0.01)
    assert {model.info.context_length for model in models} == {models[0].info.trained_context}
    models[1].deactivate()
    models[2].unload()
    assert models[0].info.cache_bytes == pytest.approx(MEMORY / 2, rel=0.01)


def test_a_stated_budget_is_kept_and_default_ones_make_way(load):
    default, stated = load(), load(cache_bytes=MEMORY * 3 // 8)
    assert stated.info.cache_bytes == MEMORY * 3 // 8
    assert default.info.cache_bytes == pytest.approx(MEMORY / 8, rel=0.01)


def test_a_cache_squeezed_to_one_context_gives_the_same_replies(load):
    model = load(context_length=128)
    prompts = [[first] * 100 for first in range(4, 9)]
    expected = [model.logits(prompt)[-1].tolist() for prompt in prompts]
    load(cache_bytes=MEMORY)
    assert model.info.cache_bytes < 2 * 128 * model.info.cache_bytes_per_token
    assert [model.logits(prompt)[-1].tolist() for prompt in prompts] == expected


def test_when_all_is_promised_the_error_names_the_settings(load):
    load(cache_bytes=MEMORY)
    with pytest.raises(ingle.OutOfMemoryError, match=r"other active models.*context_length or cache_bytes"):
        load()


def run(code, *arguments):
    return subprocess.check_output([sys.executable, "-W", "ignore", "-c", code, *arguments], text=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_count_the_caches_that_it_inherited(tmp_path):
    code = f"""
import os, sys, ingle
from ingle.backends import machine
machine.physical_bytes = lambda *_: {MEMORY}
model, other = ingle.load(sys.argv[1], threads=1), ingle.load(sys.argv[1], threads=1)
if not os.fork():
    model.deactivate()
    model.activate()
    print(model.info.cache_bytes, flush=True)
    os._exit(0)
os.wait()"""
    assert int(run(code, write_model(tmp_path / "model.gguf", "qwen3"))) == pytest.approx(MEMORY / 2, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_defaults_run_under_ulimit(smollm_path, tmp_path, limit):
    code = f"""
import resource, sys
resource.setrlimit(resource.{limit}, (4_000_000 << 10, 4_000_000 << 10))
import ingle
models = [ingle.load(path, threads=1) for path in sys.argv[1:]]
print(models[-1].chat("What is the capital of France?", temperature=0, max_tokens=12).text)"""
    assert "Paris" in run(code, write_model(tmp_path / "windowed.gguf", "gemma3"), smollm_path)
