"""What a runner offers beyond `step`: given embeddings and positions, hidden states and top-k."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ingle import InvalidRequestError
from ingle.backends.protocol import Feed, GivesHiddenStates, GivesTopK, Inputs, TakesInputs

TOKENS = list(range(10, 40))


def tensor(path, name):
    found = next(each for each in gguf.GGUFReader(path).tensors if each.name == name)
    return gguf.dequantize(found.data, found.tensor_type).astype(np.float32)


def logits(runner, tokens=TOKENS, **inputs):
    sequence = runner.create({})
    given = {sequence: Inputs(**inputs)} if inputs else {}
    return runner.step_with([Feed(sequence, tokens, len(tokens))], given).copy()


def test_given_embeddings_replace_only_their_own_feed(path_of, run):
    runner, table = run(path_of("llama")), tensor(path_of("llama"), "token_embd.weight")
    assert isinstance(runner, TakesInputs)
    plain, given = runner.create({}), runner.create({})
    feeds = [Feed(plain, [5, 6, 7], 3), Feed(given, [0] * len(TOKENS), len(TOKENS))]
    found = runner.step_with(feeds, {given: Inputs(embeddings=table[TOKENS])}).copy()
    assert_array_equal(found, np.concatenate([logits(runner, [5, 6, 7]), logits(runner)]))


def test_rope_follows_given_positions_on_each_axis(path_of, run):
    runner, as_text = run(path_of("qwen35")), np.outer(np.arange(len(TOKENS)), [1, 1, 1, 0])
    expected = logits(runner)
    assert_array_equal(logits(runner, positions=as_text), expected)
    # Attention sees only the differences between positions.
    assert_allclose(logits(runner, positions=as_text + np.array([100, 7, 31, 5])), expected, atol=0.01)
    for axis in range(3):
        stretched = as_text.copy()
        stretched[:, axis] *= 5
        assert np.abs(logits(runner, positions=stretched) - expected).max() > 0.05


def test_bad_inputs_leave_the_sequence_as_it_was(path_of, run):
    runner = run(path_of("llama"))
    feeds = [Feed(sequence := runner.create({}), TOKENS, len(TOKENS))]
    with pytest.raises(InvalidRequestError, match=r"embeddings must have the shape \(30, 96\)"):
        runner.step_with(feeds, {sequence: Inputs(embeddings=np.zeros((30, 95), np.float32))})
    with pytest.raises(InvalidRequestError, match="no feed"):
        runner.step_with(feeds, {sequence + 1: Inputs()})
    assert_array_equal(runner.step(feeds).copy(), logits(runner))


def test_hidden_states_and_top_k_agree_with_the_logits(path_of, run):
    runner = run(path_of("llama"))
    assert isinstance(runner, GivesHiddenStates)
    assert isinstance(runner, GivesTopK)
    expected = logits(runner)
    assert_allclose(runner.hidden_states() @ tensor(path_of("llama"), "output.weight").T, expected, atol=1e-4)
    ids, best = runner.step_top_k([Feed(runner.create({}), TOKENS, len(TOKENS))], 7)
    assert_array_equal(ids, np.argsort(-expected)[:, :7])
    assert_array_equal(best, -np.sort(-expected)[:, :7])
