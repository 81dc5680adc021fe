"""The contract on the native backend, with a trained model."""

import random
import threading

import psutil
import pytest

import ingle
from tests.engine.test_invisibility import check_against_alone, run_mix

PASSAGE = "Rivers carry water from the mountains to the sea, and along the way they shape valleys and feed the fields."


@pytest.fixture(scope="module")
def plain(smollm_path):
    with ingle.load(smollm_path, threads=1, prefix_cache=False, speculate=False) as model:
        yield model


def test_mixed_requests_give_the_tokens_they_give_alone(smollm_path, plain):
    small_cache = 400 * plain.info.cache_bytes_per_token
    with ingle.load(smollm_path, threads=1, context_length=192, cache_bytes=small_cache, batch_size=48) as model:
        requests = run_mix(model, random.Random(1), rounds=10, vocabulary=range(300, 306))
        replies = [stream.reply for _, _, stream in requests]
    check_against_alone(requests, plain)
    assert sum(reply.usage.cached_tokens for reply in replies) > 0


@pytest.mark.parametrize("with_draft_model", [False, True])
def test_speculation_is_used_and_invisible(smollm_path, plain, with_draft_model):
    prompt, options = f"{PASSAGE}\n{PASSAGE}\nRivers", {"max_tokens": 30, "seed": 3}
    with ingle.load(smollm_path, threads=1, draft=smollm_path if with_draft_model else None) as model:
        reply = model.complete(prompt, **options)
    assert reply.token_ids == plain.complete(prompt, **options).token_ids
    assert reply.metrics.draft_tokens_accepted > 0


def test_a_restored_session_skips_the_prefill(plain, tmp_path):
    options = {"temperature": 0, "max_tokens": 12}
    with plain.session("Be brief.", **options) as first, plain.session(**options) as second:
        opening = first.chat("What is the capital of France?")
        assert "Paris" in opening.text
        first.save(tmp_path / "chat")
        second.restore(tmp_path / "chat")
        expected, reply = first.chat("And of Italy?"), second.chat("And of Italy?")
    assert reply.token_ids == expected.token_ids
    assert reply.usage.cached_tokens >= opening.usage.total_tokens - 1


def test_load_and_unload_cycles_leave_memory_and_threads_flat(smollm_path):
    model, process, readings = ingle.Model(smollm_path, threads=2), psutil.Process(), []
    threads = set(threading.enumerate())
    for _ in range(8):
        model.warm()
        model.activate()
        model.complete([1, 2, 3], max_tokens=1)
        model.unload()
        readings.append(process.memory_info().rss)
    assert readings[-1] - readings[2] < model.info.weight_bytes / 5
    assert set(threading.enumerate()) <= threads  # those of earlier tests may end meanwhile


def test_a_prompt_is_never_read_with_characters_missing(smollm_path):
    with ingle.load(smollm_path, threads=1) as model:
        for call in (model.chat, model.complete, model.embed, model.count_tokens):
            with pytest.raises(ingle.InvalidRequestError, match=r"U\+0004"):
                call("end\4of text")
        assert model.chat("\ufeffa\0b\r\n\x1b[0m", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("template", ["llama3", "templates/chat.jinja", ""])
def test_a_name_or_path_is_not_taken_for_a_template(smollm_path, template):
    with pytest.raises(ingle.InvalidRequestError, match="Jinja source"):
        ingle.Model(smollm_path, chat_template=template)


def test_a_stop_token_inside_a_schema_ends_the_reply_unparsed(smollm_path):
    with ingle.load(smollm_path, threads=1) as model:
        reply = model.chat("Hi", schema={"const": [7, 8]}, stop_token_ids=model.tokenizer.encode("8"))
    assert (reply.finish_reason, reply.parsed, reply.text.strip()) == ("stop", None, "[7,")
