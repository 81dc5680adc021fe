"""Whatever a model and its sessions have been through, every reply equals that of a fresh model.

Real kernels run, since only they would show a sequence that belongs to another conversation.
"""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

import numpy as np
import pytest

from ingle.backends.native.runner import NativeRunner
from ingle.backends.protocol import Interrupted
from tests.engine.test_native_invisibility import SEEDS, files, load_family  # noqa: F401

SAMPLING = {"temperature": 1, "seed": 3, "max_tokens": 12, "ignore_eos": True}
some_families = pytest.mark.parametrize("family", ["llama", "qwen35", "gemma3"])


class History:
    """Random things that a program does, and the conversations that it must then have."""

    def __init__(self, model, fresh, dice, folder):
        self.model, self.fresh, self.dice, self.folder = model, fresh, dice, folder
        self.sessions = {self.new_session(): [] for _ in range(3)}
        self.saved = {}

    def new_session(self):
        return self.model.session(cache_key=self.dice.choice([None, "a", "b"]), **SAMPLING)

    def question(self):
        return {"role": "user", "content": "".join(self.dice.choices("abc", k=self.dice.choice([2, 30, 100])))}

    def play(self, moves):
        for _ in range(moves):
            session = self.dice.choice(list(self.sessions))
            if len(self.sessions[session]) > 6:
                session.messages = self.sessions[session] = self.sessions[session][:2]
            actions = [self.turn] * 3 + [self.stop, self.cancel, self.interrupt, self.stateless, self.save]
            self.dice.choice([*actions, self.restore, self.reactivate, self.reload, self.bulk])(session)
            assert session.messages == self.sessions[session]

    def expected(self, messages):
        return self.fresh.chat(messages, **SAMPLING)

    def turn(self, session):
        asked = [*self.sessions[session], self.question()]
        reply, expected = session.chat(asked[-1]), self.expected(asked)
        assert reply.token_ids == expected.token_ids
        self.sessions[session] = [*asked, expected.message]

    def stop(self, session):
        asked = [*self.sessions[session], self.question()]
        with session.stream_chat(asked[-1]) as stream:
            given = "".join(next(stream, "") for _ in range(self.dice.randint(1, 4)))
            stream.stop()
        assert self.expected(asked).text.startswith(given) and stream.reply.text == given
        self.sessions[session] = asked + [{"role": "assistant", "content": given}] * bool(given.strip())

    def cancel(self, session):
        with session.stream_chat(self.question(), max_tokens=40) as stream:
            for _ in range(self.dice.choice([0, 0, 2])):
                next(stream)

    def interrupt(self, session):
        with pytest.raises(KeyboardInterrupt), session.stream_chat(self.question(), max_tokens=200) as stream:
            next(stream)
            signal.raise_signal(signal.SIGINT)

    def stateless(self, session):
        asked = [{"role": "system", "content": "abc" * 8}, *self.sessions[session], self.question()]
        reply = self.model.chat(asked, cache_key=self.dice.choice([None, "a", "c"]), **SAMPLING)
        assert reply.token_ids == self.expected(asked).token_ids

    def save(self, session):
        session.save(path := self.folder / f"{os.getpid()} {self.dice.randrange(2)}")
        self.saved[path] = self.sessions[session]

    def restore(self, session):
        if self.saved:
            session.restore(path := self.dice.choice(list(self.saved)))
            self.sessions[session] = self.saved[path]

    def reactivate(self, _):
        self.model.deactivate()
        self.model.activate()

    def reload(self, _):
        self.model.unload()
        self.model.warm()
        self.model.activate()

    def bulk(self, _):
        tokens = self.dice.choices(range(100, 104), k=50)
        with self.model.start_logits(tokens * 2):  # and is cancelled at some point
            assert np.array_equal(self.model.logits(tokens), self.fresh.logits(tokens))

    def fork(self):
        if child := os.fork():
            assert os.wait4(child, 0)[1] == 0
            return
        try:
            for model in (self.fresh, self.model):
                model.deactivate()
                model.activate()
            self.stateless(next(iter(self.sessions)))  # which takes the number that a session's sequence once had
            for session in self.sessions:
                self.turn(session)
            self.play(6)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", SEEDS)
@some_families
def test_every_reply_equals_a_fresh_models(load_family, family, seed, tmp_path, caplog):  # noqa: F811
    dice = random.Random(f"{family} {seed}")
    fresh = load_family(prefix_cache=False, speculate=False)
    model = load_family(prefix_cache=dice.random() < 0.8, batch_size=dice.choice([24, 64]))
    history = History(model, fresh, dice, tmp_path)
    for _ in range(3):
        history.play(15)
        if hasattr(os, "fork"):
            history.fork()
    assert not caplog.records


@some_families
def test_a_step_for_a_caller_who_left_is_abandoned_and_harms_nobody(load_family, monkeypatch):  # noqa: F811
    model, fresh = load_family(speculate=False), load_family(prefix_cache=False)
    run, started, cancelled, abandoned = NativeRunner._run, threading.Event(), threading.Event(), []

    def held(runner, feeds, **settings):
        if any(len(feed.tokens) > 20 for feed in feeds) and not started.is_set():
            started.set()
            assert cancelled.wait(30)
        try:
            return run(runner, feeds, **settings)
        except Interrupted:
            abandoned.append(len(feeds))
            raise

    monkeypatch.setattr(NativeRunner, "_run", held)
    prompt, options = [100, 101, 102] * 50, SAMPLING | {"max_tokens": 200}
    for beside in (False, True):
        started.clear(), cancelled.clear()
        other = model.stream_complete([103], **options) if beside else None
        stream = model.stream_complete([90 + beside, *prompt])
        assert started.wait(30)
        stream.cancel()
        cancelled.set()
        assert not other or other.reply.token_ids == fresh.complete([103], **options).token_ids
        again = [90 + beside, *prompt]
        assert model.complete(again, **SAMPLING).token_ids == fresh.complete(again, **SAMPLING).token_ids
    assert abandoned[0] == 1


@pytest.mark.parametrize("family", ["llama"])
def test_a_flag_stops_the_kernels(load_family):  # noqa: F811
    runner = load_family()._lifecycle.engine._scheduler.runner
    runner.embed([[100, 101]])
    before = runner._hidden.copy()
    with runner.until(ctypes.c_int64(1)), suppress(Interrupted):
        runner.embed([[102, 103]])
    assert np.array_equal(runner._hidden, before)


@some_families
def test_a_long_text_embeds_alike_in_pieces(load_family):  # noqa: F811
    text = [100, 101, 103] * 70
    assert np.array_equal(load_family(batch_size=24).embed([text, [100]]), load_family().embed([text, [100]]))


INTERRUPTING = """
import random, signal, sys, ingle
from ingle.backends import registry
from tests.scripted import Scripted
registry.find = lambda _: Scripted()
model = ingle.load(sys.argv[1], chat_template="chatml")
short, dice = {"max_tokens": 3, "seed": 0}, random.Random(0)
calls = [lambda: model.logits([1, 2, 3]), lambda: model.embed("abc"), lambda: model.chat("hi", **short).text]
expected = [repr(call()) for call in calls]
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: None  # an interrupt inside a finalizer is lost, as in any program
for attempt in range(1500):
    try:
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 6e-4))
        dice.choice(calls)()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
assert [repr(call()) for call in calls] == expected
model.unload()
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signals")
def test_ctrl_c_at_any_moment_leaves_the_model_usable(scripted_file):
    subprocess.run([sys.executable, "-c", INTERRUPTING, scripted_file], check=True, timeout=120)
