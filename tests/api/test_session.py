import json
import os
import threading
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ingle
from ingle.api import session_file
from tests.scripted import Scripted

SHORT = {"max_tokens": 8, "temperature": 0}


def wait_unread(stream):
    ended = threading.Event()
    stream.add_done_callback(ended.set)
    assert ended.wait(30)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_turns_keep_their_cache_and_match_a_stateless_caller(load, recurrent, shared):
    model, plain = load(Scripted(recurrent=recurrent), prefix_cache=shared), load(prefix_cache=False)
    with model.session("Be brief.", **SHORT) as session:
        known = 0
        for text in ("one", "two", "three"):
            reply = session.chat(text)
            assert reply.usage.cached_tokens >= known
            assert reply.message == plain.chat(session.messages[:-1], **SHORT).message == session.messages[-1]
            known = reply.usage.total_tokens - 1
        assert [message["role"] for message in session.messages] == ["system", *["user", "assistant"] * 3]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("how", ["cancel", "cancel after the engine ended", "drop", "timeout", "too long"])
def test_a_turn_that_is_cancelled_or_fails_leaves_no_trace(load, recurrent, how):
    session = load(Scripted(recurrent=recurrent), prefix_cache=False).session(**SHORT)
    known = session.chat("one").usage.total_tokens - 1
    before = session.messages
    if how == "timeout":
        with pytest.raises(ingle.RequestTimeoutError):
            session.chat("two", timeout=0.005, max_tokens=4000)
    elif how == "too long":
        with pytest.raises(ingle.ContextLengthError):
            session.chat("x" * 5000)
    else:
        stream = session.stream_chat("two", max_tokens=5 if "after" in how else 4000)
        next(stream)
        if "after" in how:
            wait_unread(stream)
        if how != "drop":
            stream.cancel()
            assert stream.reply.finish_reason == "cancelled"
        del stream
    assert session.messages == before
    assert session.chat("three").usage.cached_tokens >= known
    assert len(session.messages) == 4


def test_a_stopped_turn_stays_even_if_its_stream_is_then_closed(load):
    session = load(prefix_cache=False).session()
    with session.stream_chat("one") as stream:
        next(stream)
        with pytest.raises(ingle.StateError, match="still running"):
            session.chat("too soon")
        stream.stop()
    assert session.messages[-1]["content"] == stream.reply.text != ""
    assert session.chat("two", **SHORT).usage.cached_tokens >= stream.prompt_tokens


@pytest.mark.parametrize("how", ["close", "clear", "drop"])
def test_the_cache_is_released(load, how):
    backend = Scripted()
    model = load(backend)
    session = model.session("Be brief.", **SHORT)
    session.chat("one")
    session.chat("two")
    model.embed("wait for the engine")
    assert len(backend.sequences) == 1
    if how == "close":
        session.close()
        with pytest.raises(ingle.StateError, match="closed"):
            session.chat("three")
    elif how == "clear":
        session.clear()
        assert session.messages == [{"role": "system", "content": "Be brief."}]
    else:
        del session
    model.embed("wait for the engine")
    assert not backend.sequences


def test_a_session_is_evicted_last_and_survives_deactivation(load):
    model = load(context_length=200, cache_bytes=300)
    session = model.session(**SHORT)
    session.chat("one")
    for first in range(10):
        model.complete([first] * 100, max_tokens=1)
    assert session.chat("two").usage.cached_tokens > 0
    model.deactivate()
    model.activate()
    assert session.chat("three").usage.cached_tokens == 0


def test_the_callers_messages_stay_the_callers(load):
    session, message = load().session(**SHORT), {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    session.chat(message)
    message["content"].clear()
    session.messages[0]["content"].clear()
    assert session.messages[0]["content"] == [{"type": "text", "text": "hi"}]


@pytest.fixture
def saved(load, tmp_path):
    session, path = load().session("Be brief.", **SHORT), tmp_path / "chat.ingle"
    session.chat("one é")
    session.save(path)
    return path, session.chat("two"), session.messages


def parts(path):
    data = path.read_bytes()
    size = session_file.PRELUDE.unpack_from(data)[2]
    return data[session_file.PRELUDE.size :][:size], data[session_file.PRELUDE.size + size :]


def seal(header, state, version=session_file.VERSION):
    prelude = session_file.PRELUDE.pack(
        session_file.MAGIC, version, len(header), len(state), zlib.crc32(header + state)
    )
    return prelude + header + state


@pytest.mark.parametrize("change", [None, "model", "version"])
def test_restore_continues_the_conversation(load, saved, change):
    path, expected, messages = saved
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o600
    if change == "version":
        path.write_bytes(seal(*parts(path), version=2))
    session = load(Scripted(fingerprint="other" if change == "model" else "scripted")).session(**SHORT)
    session.restore(path)
    reply = session.chat("two")
    assert (reply.token_ids, session.messages) == (expected.token_ids, messages)
    assert reply.usage.cached_tokens == (0 if change else expected.usage.cached_tokens)


def test_a_failed_save_keeps_the_old_file(load, saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path, before = saved[0], saved[0].read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ingle.ModelFileError, match="No space"):
        load().session().save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_every_damaged_byte_and_every_truncation_is_noticed(load, saved):
    path, data = saved[0], saved[0].read_bytes()
    session = load().session("mine")
    version = range(8, 12)
    flipped = [data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :] for at in range(len(data)) if at not in version]
    for damaged in [*flipped, *(data[:end] for end in range(len(data)))]:
        path.write_bytes(damaged)
        with pytest.raises(ingle.ModelFileError):
            session.restore(path)
    for other in (path.parent, path.parent / "missing"):
        with pytest.raises(ingle.ModelFileError):
            session.restore(other)
    assert session.messages == [{"role": "system", "content": "mine"}]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "a"]), inner),
    max_leaves=6,
)


def test_a_well_sealed_file_of_nonsense_gives_a_typed_error_or_a_normal_run(load, saved, caplog):
    path, model = saved[0], load()
    header, state = parts(path)

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["messages", "kv", "tokens", "lora", "fingerprint"]), json_values, st.none() | st.binary())
    def attempt(key, value, other_state):
        fields = json.loads(header)
        (fields if key in fields else fields["kv"])[key] = value
        path.write_bytes(seal(json.dumps(fields).encode(), state if other_state is None else other_state))
        with model.session(**SHORT) as session:
            try:
                session.restore(path)
                assert session.chat("two").finish_reason == "length"
            except ingle.Error as error:
                assert type(error) is not ingle.Error

    attempt()
    assert not caplog.records


def test_an_empty_message_is_refused_as_in_chat(load):
    with load().session() as session, pytest.raises(ingle.InvalidRequestError, match="empty"):
        session.chat("")


@pytest.mark.parametrize("ended", [False, True])
def test_stop_keeps_what_a_slow_reader_was_given(load, ended):
    session = load().session(max_tokens=40 if ended else 4000, logprobs=0)
    stream = session.stream_chat("one")
    given = [next(stream) for _ in range(3)]
    if ended:
        wait_unread(stream)
    stream.stop()
    reply = stream.reply
    assert (list(stream), reply.finish_reason) == ([], "stop")
    assert reply.text == session.messages[-1]["content"] == "".join(given)
    assert len(reply.token_ids) == len(reply.logprobs) == reply.usage.completion_tokens == 3


def test_stop_keeps_all_if_nobody_iterates(load):
    session = load().session(max_tokens=40)
    stream = session.stream_chat("one")
    wait_unread(stream)
    stream.stop()
    assert len(stream.reply.token_ids) == 40 and session.messages[-1]["content"] == stream.reply.text


def test_stop_during_prefill_leaves_no_empty_turn(load):
    backend = Scripted()
    session = load(backend).session(**SHORT)
    backend.hold()
    session.stream_chat("one").stop()
    backend.resume()
    assert session.messages == [{"role": "user", "content": "one"}]
    assert session.chat("two").text and len(session.messages) == 3


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_turn_that_was_taken_back_is_not_saved(load, tmp_path, recurrent):
    session = load(Scripted(recurrent=recurrent)).session(**SHORT)
    session.chat("one")
    stream = session.stream_chat("secret")
    wait_unread(stream)
    stream.cancel()
    session.save(tmp_path / "chat")
    assert json.dumps(list(b"secret"))[1:-1].encode() not in (tmp_path / "chat").read_bytes()
