"""A backend with no tensors, which checks every rule of the protocol and whose logits depend on the whole history."""

import json
import struct
import threading
import zlib
from array import array
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest

import ingle
from ingle.backends import registry
from ingle.backends.limits import check_step, plan_cache
from ingle.backends.protocol import API_VERSION, CacheFull, Description
from ingle.text.vocabulary import BYTE_SPELLINGS

START, END = 256, 257
PIECES = {"go H": 258, "AL": 259, "T now": 260, b"\xf0\x9f": 261}  # after one token for each byte
VOCABULARY = 262
WIDTH = VOCABULARY + 2  # real files pad their output matrix


def write_file(path, pieces=PIECES, **keys):
    spelt = ["".join(BYTE_SPELLINGS[b] for b in (one.encode() if isinstance(one, str) else one)) for one in pieces]
    writer = gguf.GGUFWriter(path, "scripted")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*BYTE_SPELLINGS, "<|im_start|>", "<|im_end|>", *spelt])
    writer.add_token_types([1] * 256 + [3, 3] + [1] * len(spelt))
    writer.add_token_merges(["A L"])
    writer.add_eos_token_id(END)
    for key, value in keys.items():
        (writer.add_float32 if isinstance(value, float) else writer.add_int32)(key, value)
    writer.add_tensor("weight", np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rambling(tokens, adapters):
    """Noise seeded by the whole sequence, leaning towards a cycle of letters so that some drafts are right."""
    seed = zlib.crc32(array("i", tokens).tobytes() + repr(sorted(adapters.items())).encode())
    logits = np.random.default_rng(seed).standard_normal(WIDTH, np.float32)
    logits[128:] -= 20
    logits[97 + (tokens[-1] - 96) % 7] += 5 if seed % 5 else 1
    logits[VOCABULARY:] = 50  # padding must never be sampled
    return logits


def reciting(*reply):
    """Gives these tokens and then END, after whichever part of them the sequence ends with."""
    script = [token for part in reply for token in (part.encode() if isinstance(part, str) else [part])]

    def network(tokens, _):
        said = next(n for n in range(len(script), -1, -1) if not n or tokens[-n:] == script[:n])
        logits = np.zeros(WIDTH, np.float32)
        logits[[*script, END][said]] = 30
        return logits

    return network


@dataclass
class Sequence:
    adapters: dict
    tokens: list = field(default_factory=list)
    checkpoints: set = field(default_factory=set)
    draft: int = 0


class Scripted:
    """Provider, backend and runner in one. A byte of `cache_bytes` holds one token, and forks share nothing."""

    API_VERSION = API_VERSION

    def __init__(self, network=rambling, recurrent=False, max_sequences=10_000, fingerprint="scripted"):
        self.network, self.rewinds_anywhere, self.fingerprint = network, not recurrent, fingerprint
        self.max_sequences, self.max_outputs, self.chunk_unit = max_sequences, 24, 16
        self.sequences, self.steps, self.created = {}, [], 0
        self.loaded = self.active = False
        self.permits = None  # a semaphore makes each step wait for the test
        self.waiting = threading.Semaphore(0)

    @property
    def computed(self):
        return sum(len(feed.tokens) for feeds in self.steps for feed in feeds)

    def hold(self):
        self.permits = threading.Semaphore(0)

    def allow(self, steps=0):
        """Lets that many steps run, and returns once the one after them has begun."""
        for _ in range(steps):
            assert self.waiting.acquire(timeout=30)
            self.permits.release()
        assert self.waiting.acquire(timeout=30)
        self.waiting.release()

    def resume(self):
        permits, self.permits = self.permits, None
        if permits:
            permits.release()

    def describe(self, file, settings):
        return Description(WIDTH, 4096, 1000, 1, None)

    def load(self, file, settings):
        self.settings, self.loaded = settings, True
        return _Backend(self)

    def create(self, adapters):
        return self._add(Sequence(dict(adapters)))

    def step(self, feeds):
        check_step(self, feeds, lambda sequence: len(self.sequences[sequence].tokens), WIDTH)
        self._need(sum(len(feed.tokens) for feed in feeds))
        if permits := self.permits:
            self.waiting.release()
            assert permits.acquire(timeout=30)
        rows = []
        for feed in feeds:
            state = self.sequences[feed.sequence]
            state.tokens += feed.tokens
            state.draft = feed.draft
            ends = range(len(state.tokens) - feed.outputs + 1, len(state.tokens) + 1)
            rows += [self.network(state.tokens[:end], state.adapters) for end in ends]
        self.steps.append(feeds)
        self._logits = np.array(rows, np.float32).reshape(-1, WIDTH)
        return self._logits

    def checkpoint(self, sequence):
        self._spoil_logits()
        self.sequences[sequence].checkpoints.add(len(self.sequences[sequence].tokens))

    def reachable(self, sequence, length):
        state = self.sequences[sequence]
        assert 0 <= length <= len(state.tokens)
        if self.rewinds_anywhere or length >= len(state.tokens) - state.draft:
            return length
        return max((point for point in state.checkpoints if point <= length), default=0)

    def fork(self, sequence, length):
        assert self.reachable(sequence, length) == length
        state = self.sequences[sequence]
        return self._add(Sequence(state.adapters, state.tokens[:length], {n for n in state.checkpoints if n <= length}))

    def trim(self, sequence, length):
        assert self.reachable(sequence, length) == length
        self._spoil_logits()
        state = self.sequences[sequence]
        state.tokens, state.draft = state.tokens[:length], 0
        state.checkpoints = {point for point in state.checkpoints if point <= length}

    def free(self, sequence):
        del self.sequences[sequence]

    def snapshot(self, sequence):
        state = self.sequences[sequence]
        return json.dumps([state.tokens, sorted(state.checkpoints)]).encode()

    def restore(self, snapshot, length, adapters):
        try:
            tokens, checkpoints = json.loads(snapshot)
            struct.pack(f"{length}H", *tokens)
            state = Sequence(dict(adapters), tokens, set(checkpoints))
        except (ValueError, TypeError, struct.error) as error:
            raise ingle.ModelFileError("not a snapshot") from error
        return self._add(state)

    def embed(self, texts):
        self._need(sum(map(len, texts)))
        return np.array([[len(text), text[0], text[-1]] for text in texts], np.float32)

    def close(self):
        self.active = False
        self.sequences.clear()

    def _add(self, state):
        if len(self.sequences) >= self.max_sequences:
            raise CacheFull
        self._need(len(state.tokens))
        self.created += 1
        self.sequences[self.created] = state
        return self.created

    def _need(self, tokens):
        assert self.active
        if tokens + sum(len(state.tokens) for state in self.sequences.values()) > self.capacity:
            raise CacheFull

    def _spoil_logits(self):
        if self.steps:
            self._logits[:] = np.nan


class _Backend:
    def __init__(self, runner):
        self._runner = runner

    def activate(self):
        runner = self._runner
        runner.context_length, runner.capacity = plan_cache(runner.settings, runner.describe(None, None))
        runner.batch_size, runner.active = runner.settings.batch_size or 64, True
        return runner

    def close(self):
        assert not self._runner.active
        self._runner.loaded = False


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


@pytest.fixture
def load(scripted_file, monkeypatch):
    """`load(backend, draft=backend, **config)` gives an active model, and unloads it after the test."""
    opened = []

    def load(backend=None, *, draft=None, path=scripted_file, make=ingle.load, **config):
        backend = backend or Scripted()
        order = iter([backend, draft])
        monkeypatch.setattr(registry, "find", lambda _: next(order) or backend)
        model = make(path, **{"backend": "scripted", "chat_template": "chatml", "draft": draft and path} | config)
        opened.append((backend, model))
        return model

    yield load
    for backend, model in opened:
        backend.resume()
        model.unload()
