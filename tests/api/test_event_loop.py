"""Streams started on an event loop are prepared elsewhere. The tests hold that work, and so measure no time."""

import asyncio
import threading

import pytest

import ingle
from ingle.text.tokenizer import Tokenizer

SHORT = {"max_tokens": 8, "seed": 1}


@pytest.fixture
def held(load, monkeypatch):
    """A model, and an event without which no other thread gets through tokenizing."""
    model, released, original = load(), threading.Event(), Tokenizer._encode

    def encode(*arguments):
        assert threading.current_thread() is threading.main_thread() or released.wait(30)
        return original(*arguments)

    monkeypatch.setattr(Tokenizer, "_encode", encode)
    yield model, released
    released.set()


def on_a_loop(function):
    async def main():
        return function()

    return asyncio.run(main())


@pytest.mark.parametrize("method", ["chat", "complete"])
def test_the_call_returns_first_and_gives_the_same_reply(held, method):
    model, released = held
    stream = on_a_loop(lambda: getattr(model, f"stream_{method}")("hi", regex="[a-g]+", n=2, **SHORT))
    expected = getattr(model, method)("hi", regex="[a-g]+", n=2, **SHORT)
    assert (stream.done, model.active_requests) == (False, 1)
    released.set()
    assert stream.prompt_tokens == expected.usage.prompt_tokens
    assert [choice.token_ids for choice in stream.reply.choices] == [choice.token_ids for choice in expected.choices]


def test_what_the_caller_changes_afterwards_is_not_seen(held):
    model, released = held
    messages, ids, schema = [{"role": "user", "content": "hi"}], [1, 2], {"enum": ["before"]}
    tool = {"name": "ring", "parameters": {"type": "object", "properties": {}}}
    calls = [
        lambda: model.stream_chat(messages, tools=[tool], **SHORT),
        lambda: model.stream_complete(ids, **SHORT),
        lambda: model.stream_complete("x", schema=schema, seed=1),
    ]
    expected = [call().reply.token_ids for call in calls]
    ahead = on_a_loop(lambda: [model.stream_complete("x", **SHORT) for _ in range(8)])  # take every helper thread
    streams = [on_a_loop(call) for call in calls]
    messages[0]["content"], ids[0], schema["enum"][0], tool["name"] = "bye", 3, "after", "knock"
    released.set()
    assert [stream.reply.token_ids for stream in streams] == expected
    assert {stream.reply.finish_reason for stream in ahead} == {"length"}


@pytest.mark.parametrize(("method", "reason"), [("stop", "stop"), ("cancel", "cancelled")])
def test_a_stream_ends_without_waiting_for_its_preparation(held, method, reason):
    model, _ = held
    stream = on_a_loop(lambda: model.stream_chat("hi", schema={"type": "object"}))
    getattr(stream, method)()
    assert (list(stream), stream.reply.finish_reason, stream.prompt_tokens) == ([], reason, 0)


def test_preparation_counts_towards_the_timeout(held):
    with pytest.raises(ingle.RequestTimeoutError):
        list(on_a_loop(lambda: held[0].stream_chat("hi", timeout=0.01)))


def test_unloading_cancels_it_and_leaves_no_thread(held):
    model, released = held
    threads = set(threading.enumerate())
    streams = on_a_loop(lambda: [model.stream_chat("hi") for _ in range(8)])
    streams[0].add_done_callback(released.set)
    model.unload()
    assert {stream.reply.finish_reason for stream in streams} == {"cancelled"}
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("message", "options", "error"),
    [("x" * 5000, {}, ingle.ContextLengthError), ("hi", {"regex": "("}, ingle.GrammarError)],
    ids=["too long", "bad regex"],
)
def test_an_error_comes_from_the_stream_and_leaves_a_session_as_it_was(load, message, options, error):
    session = load().session(**SHORT)

    async def main():
        with pytest.raises(error):
            await anext(session.stream_chat(message, **options))
        return await session.stream_chat("again")

    reply = asyncio.run(main())
    assert session.messages == [{"role": "user", "content": "again"}, reply.message]
