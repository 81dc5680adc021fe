"""The native backend on real weights."""

import inspect
import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ingle
from tests.reference import float_logits, mean_divergence

LLAMA_CPP_DIVERGENCE = 0.00283  # on this text, in Q8_0, as benchmarks/accuracy.py measures it


@pytest.fixture(scope="module")
def tokens(smollm_path):
    return ingle.Tokenizer.load(smollm_path).encode(inspect.getsource(textwrap))[:384]


@pytest.fixture(scope="module")
def logits(smollm_path, tokens):
    with ingle.load(smollm_path, backend="native") as model:
        return model.logits(tokens)


def test_it_is_as_accurate_as_llama_cpp(smollm_path, tokens, logits):
    assert mean_divergence(float_logits(smollm_path, tokens), logits) <= 1.25 * LLAMA_CPP_DIVERGENCE


@pytest.mark.parametrize(("threads", "batch_size"), [(1, 1), (3, 7), (64, 100)])
def test_logits_do_not_depend_on_threads_chunks_or_batch_mates(smollm_path, tokens, logits, threads, batch_size):
    with ingle.load(smollm_path, threads=threads, batch_size=batch_size) as model:
        mates = [model.stream_complete(tokens[i:50], max_tokens=8) for i in (1, 2)]
        np.testing.assert_array_equal(model.logits(tokens[:270]), logits[:270])
        assert all(mate.reply.token_ids for mate in mates)


def test_the_command_line_measures_speed_beside_the_limits(smollm_path):
    command = [sys.executable, "-m", "ingle", "bench", smollm_path, "--prompt-tokens=16", "--tokens=4", "--json"]
    figures = json.loads(subprocess.check_output(command))
    assert min(figures[name] for name in ("prefill", "prefill_limit", "decode", "decode_limit")) > 0
