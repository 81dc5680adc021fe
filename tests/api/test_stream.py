"""Steps are held by the test, so that ending a request is shown to work in mid-step without measuring time."""

import asyncio
import signal
import threading

import pytest

import ingle
from tests.scripted import Scripted, reciting


@pytest.fixture
def held(load):
    backend = Scripted()
    model = load(backend, speculate=False)
    backend.hold()
    return model, backend


@pytest.mark.parametrize(("method", "reason"), [("stop", "stop"), ("cancel", "cancelled"), ("close", "cancelled")])
@pytest.mark.parametrize(("prompt_length", "tokens"), [(1, 3), (3000, 0)])
def test_another_thread_ends_a_stream_during_a_step(held, method, reason, prompt_length, tokens):
    model, backend = held
    stream = model.stream_complete([1] * prompt_length)
    backend.allow(3)
    threading.Thread(target=getattr(stream, method)).start()
    text = "".join(stream)
    assert (stream.reply.finish_reason, len(stream.reply.token_ids), stream.reply.text) == (reason, tokens, text)


def test_stop_releases_text_that_was_held_back(load):
    backend = Scripted(reciting("go HALT"))
    model = load(backend, speculate=False)
    backend.hold()
    stream = model.stream_complete("x", stop="HALT")
    backend.allow(5)
    stream.stop()
    assert stream.reply.text == "go HA"


def test_dropping_a_stream_cancels_it_but_its_events_keep_it(held):
    model, backend = held
    model.stream_complete([1])
    events = model.stream_complete([2], max_tokens=5).events()
    backend.resume()
    assert len(list(events)) == 5
    assert model.active_requests == 0


def test_a_timeout_carries_the_partial_reply(held):
    model, _ = held
    with pytest.raises(ingle.RequestTimeoutError) as raised:
        model.complete([1], timeout=0.01)
    assert (raised.value.code, raised.value.reply.finish_reason) == ("timeout", "cancelled")

    async def wait():
        await model.stream_complete([1], timeout=0.01)

    with pytest.raises(ingle.RequestTimeoutError):
        asyncio.run(wait())


def test_a_timeout_ends_a_stream_that_nobody_reads(load):
    stream, ended = load().stream_complete([1], timeout=0.01, n=20), threading.Event()
    stream.add_done_callback(ended.set)
    assert ended.wait(30)
    with pytest.raises(ingle.RequestTimeoutError):
        list(stream)


def test_ctrl_c_ends_a_blocking_call(held):
    model, backend = held
    session = model.session()
    threading.Thread(target=lambda: (backend.allow(), signal.raise_signal(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        session.chat("hi")
    assert (model.active_requests, session.messages) == (0, [])


def test_a_stalled_reader_or_failing_callback_affects_no_other_request(load):
    model = load()
    stalled = model.stream_complete([1], max_tokens=50, seed=1)
    stalled.add_done_callback(lambda: 1 / 0)
    first = next(stalled)
    other = model.complete([1], max_tokens=50, seed=1)
    assert first + "".join(stalled) == other.text


def test_events_cover_every_choice(load):
    stream = load().stream_complete([1], n=3, max_tokens=8, temperature=2)
    texts = ["", "", ""]
    for event in stream.events():
        texts[event.choice] += event.text
    assert texts == [choice.text for choice in stream.reply.choices]
    assert "".join(stream) == texts[0]


def test_async_readers_leave_the_loop_free(held):
    model, backend = held

    async def read(seed):
        stream = model.stream_complete([seed], max_tokens=20)
        text = "".join([piece async for piece in stream])
        return text == (await stream).text == "".join([event.text async for event in stream.events()]) != ""

    async def main():
        readers = asyncio.gather(*map(read, range(100)))
        await asyncio.sleep(0.01)  # would never return if a reader blocked
        backend.resume()
        return await readers

    assert all(asyncio.run(main()))


def test_cancelling_the_task_cancels_the_request(held):
    stream = held[0].stream_complete([1])

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream, 0.01)

    asyncio.run(main())
    assert stream.reply.finish_reason == "cancelled"
