"""Batching, caching, eviction, cancels and speculation never change a token."""

import random

import pytest

from tests.scripted import Scripted, rambling

ADAPTERS = {"a": "a.gguf", "b": "b.gguf"}


def often_wrong(tokens, adapters):
    return rambling(tokens if len(tokens) % 4 else [*tokens, 0], adapters)


def random_options(dice):
    return {
        "max_tokens": dice.randint(1, 30),
        "seed": dice.randrange(100),
        "temperature": dice.choice([0, 0.7, 1.2]),
        "n": dice.choice([1, 1, 1, 3]),
        "lora": dice.choice([{}, {}, {"a": 1}, {"a": 0.5}, {"b": 1}]),
        "repeat_penalty": dice.choice([1, 1.1]),
        "frequency_penalty": dice.choice([0, 0.1]),
        "logprobs": dice.choice([None, None, 2]),
        "stop": dice.choice([(), (), "gab"]),
        "regex": dice.choice([None, None, None, "[a-g]{3}: fixed text [a-g]{9}"]),
    }


def run_mix(model, dice, rounds=25, vocabulary=range(97, 104)):
    """Returns (prompt, options, stream) for requests that share prefixes, overlap and are cut short at random."""
    histories, requests = [[dice.choice(vocabulary)]], []
    for _ in range(rounds):
        base = dice.choice(histories)
        prompt = base[: dice.choice([len(base), dice.randint(1, len(base))])][:90]
        prompt += dice.choices(vocabulary, k=dice.choice([0, 3, 40]))
        options = random_options(dice)
        if not model.info.adapters:
            del options["lora"]
        requests.append((prompt, options, model.stream_complete(prompt, **options)))
        histories.append(prompt)
        old_prompt, _, stream = dice.choice(requests[-4:])
        action = dice.random()
        if action < 0.2:
            next(stream, None)
            dice.choice([stream.cancel, stream.stop])()
        elif action < 0.45:
            histories.append(old_prompt + stream.reply.token_ids)
        elif action < 0.5:
            model.logits(prompt)
    return requests


def check_against_alone(requests, plain):
    for prompt, options, stream in requests:
        for got, alone in zip(stream.reply.choices, plain.complete(prompt, **options).choices, strict=True):
            assert got.token_ids == alone.token_ids[: len(got.token_ids)]
            if got.finish_reason == "length" or got.stop_string:
                assert (got.token_ids, got.text, got.logprobs) == (alone.token_ids, alone.text, alone.logprobs)


@pytest.mark.parametrize("seed", range(40))
def test_each_request_gives_the_tokens_it_gives_alone(load, seed, caplog):
    dice = random.Random(seed)
    plain = load(prefix_cache=False, speculate=False, adapters=ADAPTERS)
    backend = Scripted(recurrent=seed % 2, max_sequences=dice.choice([1, 3, 10_000, 10_000]))
    draft = Scripted(often_wrong, recurrent=dice.random() < 0.5, max_sequences=4) if seed % 3 == 0 else None
    shared = dice.random() < 0.8
    model = load(
        backend,
        draft=draft,
        adapters=ADAPTERS,
        context_length=160,
        cache_bytes=dice.choice([160, 400, 100_000]) * (2 if draft else 1),
        batch_size=dice.choice([1, 7, 64, 256]),
        prefix_cache=shared,
    )
    check_against_alone(run_mix(model, dice), plain)
    model.logits([1])  # by now the engine has put everything away
    assert shared or not backend.sequences
    assert model.active_requests == 0
    assert not caplog.records
