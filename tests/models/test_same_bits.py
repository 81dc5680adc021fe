"""A token's logits depend on the tokens before it and on nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ingle.backends.protocol import Feed
from tests.models.feeding import logits_of
from tests.models.random_files import VARIANTS
from tests.models.record import PROMPT

OTHER = PROMPT[::-1]


@pytest.fixture(params=[variant for variant in VARIANTS if variant != "bert"])
def path(request, path_of):
    return path_of(request.param)


@pytest.fixture
def runner(run, path):
    return run(path)


@pytest.fixture
def expected(runner):
    return logits_of(runner, PROMPT)


def started(runner, length):
    sequence = runner.create({})
    runner.step([Feed(sequence, PROMPT[:length], 0)])
    return sequence


def assert_continues(runner, sequence, length, expected):
    assert_array_equal(logits_of(runner, PROMPT[length : length + 9], sequence, 5), expected[length : length + 9])


def test_chunks_threads_and_batch_mates(run, path, runner, expected):
    assert_array_equal(logits_of(runner, PROMPT[:80], chunk=1), expected[:80])
    assert_array_equal(runner.step([Feed(runner.create({}), PROMPT, 30)]), expected[-30:])
    crowded, done = run(path, threads=3), 0
    before, sequence, after = (crowded.create({}) for _ in range(3))
    for count in (2, 1, 61, 1, 130, 7, 53, 3, 72):
        outputs = min(count, 27)
        feeds = [Feed(before, OTHER[:11], 2), Feed(sequence, PROMPT[done : done + count], outputs), Feed(after, [9], 0)]
        done += count
        assert_array_equal(crowded.step(feeds)[2:], expected[done - outputs : done])


def test_forks_and_snapshots(runner, expected):
    first = started(runner, 250)
    second, third = runner.fork(first, 250), runner.fork(first, 250)
    restored = runner.restore(runner.snapshot(first), 250, {})
    logits = runner.step([Feed(first, OTHER[:20], 0), Feed(second, PROMPT[250:260], 10)])
    assert_array_equal(logits, expected[250:260])
    for sequence, length in ((second, 260), (third, 250), (restored, 250)):
        assert_continues(runner, sequence, length, expected)


def test_a_snapshot_holds_nothing_of_the_memory_s_earlier_owners(runner):
    clean = runner.snapshot(first := started(runner, 37))
    runner.free(first)
    runner.step([Feed(other := runner.create({}), OTHER, 0)])
    runner.free(other)
    assert runner.snapshot(started(runner, 37)) == clean


def test_trimming_a_draft(runner, expected):
    """Each round is (tokens, how many are a draft, how many of those are kept)."""
    sequence, length = runner.create({}), 0
    for count, draft, kept in (
        (3, 3, 0),
        (4, 4, 2),
        (129, 4, 0),
        (5, 4, 4),
        (6, 5, 1),
        (3, 3, 0),
        (3, 3, 1),
        (2, 1, 0),
    ):
        right = count - draft + kept
        tokens = PROMPT[length : length + right] + OTHER[: count - right]
        outputs = min(count, 8)
        logits = runner.step([Feed(sequence, tokens, outputs, draft)])
        assert_array_equal(logits[: outputs - count + right], expected[length + count - outputs : length + right])
        length += right
        runner.trim(sequence, length)
    assert_continues(runner, sequence, length, expected)


def test_checkpoints(runner, expected):
    sequence = started(runner, 100)
    runner.checkpoint(sequence)
    runner.step([Feed(sequence, PROMPT[100:150], 0)])
    runner.checkpoint(sequence)
    for _ in range(3):
        runner.step([Feed(sequence, OTHER[:100], 0)])
    assert runner.reachable(sequence, 151) >= 150
    assert_continues(runner, runner.fork(sequence, 150), 150, expected)
    runner.trim(sequence, 100)
    assert_continues(runner, sequence, 100, expected)


def test_embedding_alone_and_together(runner):
    texts = [PROMPT[:5], OTHER[:70], PROMPT[:1]]
    assert_array_equal(runner.embed(texts), np.concatenate([runner.embed([text]) for text in texts]))
