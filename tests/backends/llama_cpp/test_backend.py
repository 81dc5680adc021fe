"""What is particular to this backend. The reference is llama-cpp-python's own high-level class."""

import logging
import os
from contextlib import closing, contextmanager

import numpy as np
import pytest

import ingle
from ingle.backends import llama_cpp as provider
from ingle.backends import registry
from ingle.backends.llama_cpp import backend, context, weights
from ingle.backends.llama_cpp.library import bindings
from ingle.backends.protocol import CacheFull, Feed, Settings
from ingle.base.errors import InvalidRequestError, ModelFileError, OutOfMemoryError, StateError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from tests.backends import tiny_files

pytestmark = pytest.mark.llama_cpp

TOKENS = list(range(30, 70))


def warm(path, **settings):
    with ModelFile(path) as file:
        return closing(provider.load(file, Settings(threads=1, **settings)))


@contextmanager
def active(path, **settings):
    with warm(path, **settings) as model, closing(model.activate()) as running:
        yield running


def reference(path, **arguments):
    return closing(bindings().Llama(str(path), n_threads=1, n_threads_batch=1, **arguments))


@pytest.mark.parametrize("architecture", ["gemma2", "mamba", "jamba"])
@pytest.mark.parametrize("flash_attention", [False, True])
def test_logits_with_an_adapter_equal_the_reference(tiny_model, tmp_path, architecture, flash_attention):
    adapter = tiny_files.write_adapter(tmp_path / "adapter.gguf", architecture)
    with reference(tiny_model(architecture), logits_all=True, lora_path=str(adapter), lora_scale=0.7) as llama:
        llama.eval(TOKENS)
        expected = llama.scores[: len(TOKENS)].copy()
    with active(tiny_model(architecture), adapters={"a": adapter}, flash_attention=flash_attention) as running:
        logits = running.step([Feed(running.create({"a": 0.7}), TOKENS, len(TOKENS))])
    np.testing.assert_allclose(logits, expected, atol=0.03)


def test_an_encoder_embeds_as_the_reference_does(tiny_model):
    path = tiny_model("eurobert")
    texts = [f"text {number}" * number for number in range(1, 20)] + ["long " * 120]
    with reference(path, embedding=True, n_ctx=1024, n_batch=1024, n_ubatch=1024) as llama:
        ids, expected = [llama.tokenize(text.encode()) for text in texts], [llama.embed(text) for text in texts]
    with ModelFile(path) as file:
        assert not provider.describe(file, Settings(threads=1)).generates
    with active(path) as running:
        np.testing.assert_allclose(running.embed(ids[:-1]), expected[:-1], atol=0.02)
        np.testing.assert_allclose(running.embed(ids), expected, atol=0.02)
        with pytest.raises(StateError, match="only embeds"):
            running.create({})


@pytest.mark.parametrize(("architecture", "layers"), [("llama", 2), ("jamba", 1), ("mamba", 0)])
def test_only_attention_layers_cost_memory_per_token(tiny_model, architecture, layers):
    with ModelFile(tiny_model(architecture)) as file:
        assert provider.describe(file, Settings(threads=1)).cache_bytes_per_token == layers * 2 * tiny_files.WIDTH * 2


def test_a_full_cache_undoes_the_passes_of_other_adapters(tiny_model, tmp_path):
    adapters = {"a": tiny_files.write_adapter(tmp_path / "adapter.gguf", "jamba")}
    with active(tiny_model("jamba"), adapters=adapters, context_length=512, cache_bytes=512 * 256) as running:
        expected = running.step([Feed(running.create({}), TOKENS, 1)])
        plain, adapted = running.create({}), running.create({"a": 1})
        running.step([Feed(plain, TOKENS[:20], 0)])
        with pytest.raises(CacheFull):
            running.step([Feed(plain, [9] * 5, 1), Feed(adapted, [9] * 500, 1)])
        np.testing.assert_allclose(running.step([Feed(plain, TOKENS[20:], 1)]), expected, atol=0.01)


def test_a_window_that_has_moved_on_is_not_reachable(tiny_model):
    with active(tiny_model("gemma2"), context_length=512, cache_bytes=512 * 512) as running:
        other, sequence = running.create({}), running.create({})
        running.step([Feed(other, [9] * 300, 0), Feed(sequence, TOKENS * 5, 0)])
        running.trim(other, 0)
        running.step([Feed(other, [9] * 310, 0)])  # runs on into the cells that have left the window
        assert [running.reachable(sequence, length) for length in (20, 40, 200)] == [0, 40, 200]


def test_it_supplies_a_tokenizer_that_ours_lacks(tmp_path):
    path = tiny_files.write_model(tmp_path / "model.gguf", "llama", "chameleon")
    with ModelFile(path) as file:
        name, chosen, _ = registry.choose("auto", file, Settings(threads=1))
        tokenizer = registry.load_tokenizer(chosen, file)
    assert name == "llama.cpp"
    text = "hello 123 \0 é🌵 <tool_call><|end|>"
    with reference(path, vocab_only=True) as llama:
        assert tokenizer.encode(text, special="all") == llama.tokenize(text.encode(), add_bos=False, special=True)
    untrusted = tokenizer.encode(text, special="none")
    assert tokenizer.decode(untrusted) == text
    assert not {tiny_files.MARKER, tiny_files.END} & set(untrusted)


def test_auto_falls_to_it_for_another_architecture(tiny_model):
    with ModelFile(tiny_model("mamba")) as file:
        assert registry.choose("auto", file, Settings(threads=1))[0] == "llama.cpp"


def test_refusals_are_typed_and_name_the_cause(tiny_model, tmp_path):
    with pytest.raises(UnsupportedModelError, match="unheard-of"):
        warm(tiny_files.write_model(tmp_path / "a.gguf", "unheard-of", blocks=[{}]))
    with pytest.raises(ModelFileError, match="attn_norm"):
        warm(tiny_files.write_model(tmp_path / "b.gguf", "llama", blocks=[tiny_files.ATTENTION]))
    with pytest.raises(ModelFileError, match="not a LoRA adapter"):
        warm(tiny_model("llama"), adapters={"a": tiny_files.write_adapter(tmp_path / "c.gguf", "mamba")})


@pytest.mark.parametrize("damage", [{"block_count": 100_000}, {"rope.dimension_count": 4096}])
def test_a_file_that_would_abort_llama_cpp_is_an_error(tmp_path, monkeypatch, damage):
    monkeypatch.setitem(tiny_files.PARTICULAR, "gemma2", tiny_files.PARTICULAR["gemma2"] | damage)
    with pytest.raises(ModelFileError, match=r"llama\.cpp crashes"):
        ingle.load(tiny_files.write_model(tmp_path / "model.gguf", "gemma2"))


def test_a_context_past_the_learned_positions_is_refused(tiny_model):
    with pytest.raises(InvalidRequestError, match="1024 positions"):
        warm(tiny_model("gpt2"), context_length=1025)
    with active(tiny_model("gpt2"), batch_size=10**9) as running:
        assert np.isfinite(running.step([Feed(running.create({}), [7] * 1024, 1)])).all()


def test_a_gpu_that_the_build_lacks_is_an_error(tiny_model):
    if bindings().llama_supports_gpu_offload():
        pytest.skip("this build can use a GPU")
    with pytest.raises(UnsupportedModelError, match="CMAKE_ARGS"):
        warm(tiny_model("llama"), device="gpu")


def test_offloaded_weights_last_only_while_active(tmp_path, monkeypatch):
    """Runs on a CPU build too, where llama.cpp keeps the layers that it is asked to offload."""
    opened = []

    def record(*arguments, **fields):
        opened.append((fields.get("n_gpu_layers"), weights.Weights(*arguments, **fields)))
        return opened[-1][1]

    def held():
        return [layers for layers, model in opened if model._free.alive]

    monkeypatch.setattr(backend, "_has_gpu", lambda: True)
    monkeypatch.setattr(backend, "Weights", record)
    path = tiny_files.write_model(tmp_path / "model.gguf", "llama")
    with warm(path, device="gpu", gpu_layers=1) as model:
        assert held() == [None]
        with closing(model.activate()) as running:
            assert held() == [None, 1]
            assert np.isfinite(running.step([Feed(running.create({}), TOKENS, 1)])).all()
        assert held() == [None]
        os.utime(path, (0, 0))
        with pytest.raises(ModelFileError, match="changed"):
            model.activate()
    assert held() == []


def test_a_default_context_shrinks_to_fit_the_device(tiny_model, monkeypatch):
    real = context.Context

    def small_device(weights, settings, cells):
        if cells > 1500:
            raise OutOfMemoryError("no room")
        return real(weights, settings, cells)

    monkeypatch.setattr(context, "Context", small_device)
    with active(tiny_model("llama")) as running:
        assert running.context_length == 1024
    with pytest.raises(OutOfMemoryError), active(tiny_model("llama"), context_length=2048):
        pass


def test_mlock_works_or_says_why_not(tiny_model):
    try:
        with active(tiny_model("llama"), mlock=True) as running:
            assert np.isfinite(running.step([Feed(running.create({}), TOKENS, 1)])).all()
    except OutOfMemoryError as error:
        assert "mlock" in str(error)


def test_the_log_goes_to_our_logger_and_not_to_stderr(tiny_model, caplog, capfd):
    with caplog.at_level(logging.DEBUG, "ingle"), active(tiny_model("llama")):
        pass
    assert any(record.name == "ingle.llama_cpp" and "n_ctx" in record.message for record in caplog.records)
    assert "n_ctx" not in "".join(capfd.readouterr())
