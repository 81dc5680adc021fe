"""The sampler against a plain reference that sorts the whole vocabulary."""

from collections import Counter

import numpy as np
import pytest

import ingle
from ingle.engine.sampler import Sampler, largest, log_probabilities, nucleus_floor

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1}


def distribution(logits, options):
    order = np.argsort(-logits, kind="stable")[: options.top_k or None]
    values = logits[order].astype(np.float64)
    chances = np.exp(values - values[0]) / np.exp(values - values[0]).sum()
    kept = (np.cumsum(chances) - chances < options.top_p) & (chances >= options.min_p * chances[0])
    weights = np.exp((values[kept] - values[0]) / options.temperature)
    return dict(zip(order[kept].tolist(), weights / weights.sum(), strict=True))


def draws(logits, options, count, choice=0):
    sampler = Sampler(options, 1, choice)
    return [sampler.sample(logits.copy(), range(position)) for position in range(count)]


@pytest.mark.parametrize("size", [5, 1024, 1031, 50_257, 151_936])
@pytest.mark.parametrize("count", [1, 40, 256])
@pytest.mark.parametrize("kind", ["distinct", "ties", "masked", "best last"])
def test_largest_equals_a_sort(size, count, kind):
    random = np.random.default_rng(size)
    logits = random.standard_normal(size, np.float32)
    if kind == "ties":
        logits = logits.round()
    elif kind == "masked":
        logits[:-3][random.random(size - 3) > 10 / size] = -np.inf
    elif kind == "best last":
        logits.sort()
    values, tokens = map(list, zip(*largest(logits, count), strict=True))
    assert values == logits[tokens].tolist() == np.sort(logits)[::-1][:count].tolist()
    assert len(set(tokens)) == len(tokens)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        PLAIN,
        PLAIN | {"temperature": 0.5},
        PLAIN | {"top_k": 3, "temperature": 4},
        PLAIN | {"top_p": 0.6, "temperature": 3},
        PLAIN | {"min_p": 0.2, "temperature": 3},
        PLAIN | {"top_p": 0.97, "temperature": 5},
        PLAIN | {"top_k": 300, "temperature": 50},
        {"top_k": 300, "top_p": 0.99, "min_p": 0.002, "temperature": 5},
        {"top_k": 10, "top_p": 0.8, "min_p": 0.1, "temperature": 2},
    ],
)
def test_draws_follow_the_reference_distribution(settings):
    logits = np.random.default_rng(3).standard_normal(2500, np.float32) * 3
    options, count = ingle.Options(**settings), 4000
    expected, seen = distribution(logits, options), Counter(draws(logits, options, count))
    assert seen.keys() <= expected.keys()
    for token, chance in expected.items():
        assert abs(seen[token] - chance * count) < 5 * (chance * count) ** 0.5 + 3


@pytest.mark.parametrize("share", [0.05, 0.5, 0.97])
def test_the_nucleus_of_a_flat_distribution_is_exact(share):
    logits = np.random.default_rng(4).standard_normal(20_000, np.float32)
    options = ingle.Options(**PLAIN | {"top_p": share})
    gaps = logits - logits.max()
    kept = np.flatnonzero(gaps >= nucleus_floor(gaps, np.exp(gaps), share * np.exp(gaps).sum()))
    assert set(kept.tolist()) == distribution(logits, options).keys()


def test_draws_depend_on_seed_choice_and_position_only():
    logits, options = np.zeros(1000, np.float32), ingle.Options(**PLAIN)
    first = draws(logits, options, 20)
    assert Sampler(options, 1, 0).sample(logits.copy(), range(13)) == first[13]
    assert len(set(first)) > 15
    assert draws(logits, options, 20, choice=1) != first


def test_bias_comes_before_the_penalties():
    options = ingle.Options(
        temperature=0,
        logit_bias={0: 4},
        repeat_penalty=2,
        repeat_last_n=4,
        presence_penalty=0.5,
        frequency_penalty=0.25,
    )
    sampler, logits = Sampler(options, 0, 0), np.array([2, -2, 2, 2, 2], np.float32)
    for token in (2, 2):
        sampler.note(token)
    sampler.sample(logits, [3, 0, 1, 2, 2])
    assert logits.tolist() == [(2 + 4) / 2, -2 * 2, 2 / 2 - 0.5 - 2 * 0.25, 2, 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, PLAIN])
def test_a_value_that_is_not_finite_is_an_error(bad, settings):
    logits = np.arange(5000, dtype=np.float32)
    logits[77] = bad
    with pytest.raises(ingle.ModelFileError, match="NaN"):
        draws(logits, ingle.Options(**settings), 1)


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"top_p": 0}, {"top_p": 0, "top_k": 0}, {"min_p": 1}])
def test_extreme_settings_choose_the_best_token(settings):
    logits = np.random.default_rng(5).standard_normal(3000, np.float32) * 10
    assert set(draws(logits, ingle.Options(**settings), 20)) == {logits.argmax()}


def test_log_probabilities():
    np.testing.assert_allclose(
        log_probabilities(np.log(np.array([1, 3, 4], np.float32)) + 80), np.log([1 / 8, 3 / 8, 0.5]), 1e-4
    )
