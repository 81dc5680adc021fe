"""Converted checkpoints against what transformers computed from them."""

import numpy as np
import pytest

import ingle
from ingle.gguf.convert import convert
from tests.gguf.files import write_checkpoint
from tests.models.feeding import logits_of
from tests.models.record_transformers import CHECKPOINTS, COLUMNS, GRANITE, POSITIONS, PROMPT, QUESTION, RECORDING, TEXT

TOLERANCE = 0.03  # logits have a spread of 1 to 2; ingle keeps keys and values as float16


@pytest.fixture(scope="module")
def recorded():
    with np.load(RECORDING) as results:
        return dict(results)


def converted(tmp_path, name):
    write_checkpoint(tmp_path / name, **CHECKPOINTS[name])
    convert(tmp_path / name, tmp_path / "out.gguf", "F32")
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_random_checkpoints(name, run, recorded, tmp_path):
    assert recorded[name].std() > 1
    logits = logits_of(run(converted(tmp_path, name)), PROMPT)
    np.testing.assert_allclose(logits[POSITIONS, COLUMNS], recorded[name], atol=TOLERANCE)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_llama_cpp_reads_the_converted_files_alike(name, recorded, tmp_path):
    from llama_cpp import Llama

    path = str(converted(tmp_path, name))
    peer = Llama(path, n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    peer.eval(PROMPT)
    np.testing.assert_allclose(peer.scores[POSITIONS, COLUMNS], recorded[name], atol=2 * TOLERANCE)


@pytest.mark.parametrize(("one", "other"), [("granite-4", "granite-4-nope"), ("smollm3", "smollm3-yarn")])
def test_a_wrong_rope_would_show(one, other, recorded):
    assert np.abs(recorded[one] - recorded[other]).max() > 10 * TOLERANCE


@pytest.mark.parametrize(("kind", "mean_error", "agreement"), [(":F16", 0.005, 0.98), ("", 0.35, 0.85)])
def test_granites_logits(kind, mean_error, agreement, recorded):
    """This model is sensitive to rounding: from the Q8_0 file llama.cpp gets an error of 0.27, and agrees at 94%."""
    with ingle.load(GRANITE + kind, backend="native", threads=1) as model:
        logits = model.logits(recorded["text_ids"].tolist())
    assert np.abs(np.take_along_axis(logits, recorded["best_ids"], 1) - recorded["best_logits"]).mean() < mean_error
    assert (logits.argmax(1) == recorded["best_ids"][:, 0]).mean() >= agreement


def test_granites_tokens(granite_path, recorded):
    tokenizer = ingle.Tokenizer.load(granite_path)
    assert tokenizer.encode(TEXT, add_special=True, special="all") == recorded["text_ids"].tolist()
    assert tokenizer.decode(recorded["text_ids"]) == TEXT


def test_granites_template_and_end_token(granite_path, recorded):
    with ingle.load(granite_path, backend="native", threads=1) as model:
        reply = model.chat(QUESTION, temperature=0, max_tokens=200)
        assert model.count_chat_tokens(QUESTION) == len(recorded["chat_ids"])
        assert reply.text == model.complete(recorded["chat_ids"].tolist(), temperature=0, max_tokens=200).text
    assert reply.finish_reason == "stop"
