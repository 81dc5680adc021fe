"""What the engine relies on, asked of every backend. INGLE_TEST_DEVICE=gpu offloads the llama.cpp cases."""

import os
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from ingle.backends import registry
from ingle.backends.protocol import CacheFull, Feed, Settings
from ingle.base.errors import ContextLengthError, InvalidRequestError, ModelFileError, OutOfMemoryError
from ingle.gguf.reader import ModelFile
from tests.backends import tiny_files

CONTEXT, BATCH = 256, 64
TOKENS = np.random.default_rng(1).integers(20, 250, CONTEXT).tolist()
OTHER = TOKENS[::-1]
CASES = [
    *(pytest.param(("native", model), id=f"native-{model}") for model in ("smollm", "llama")),
    *(
        pytest.param(("llama.cpp", model), id=f"llama.cpp-{model}", marks=pytest.mark.llama_cpp)
        for model in ("smollm", "llama", "gemma2", "mamba", "jamba")
    ),
]


@dataclass
class Case:
    backend: str
    model: str
    path: Path
    settings: Settings

    @contextmanager
    def warm(self, **changes):
        with ModelFile(self.path) as file:
            settings = replace(self.settings, **changes)
            _, provider, _ = registry.choose(self.backend, file, settings)
            backend = provider.load(file, settings)
        with closing(backend):
            yield backend

    @contextmanager
    def active(self, **changes):
        with self.warm(**changes) as backend, closing(backend.activate()) as runner:
            yield runner

    def describe(self):
        with ModelFile(self.path) as file:
            return registry.choose(self.backend, file, self.settings)[2]

    def assert_same(self, actual, expected):
        """Only the native backend promises the same bits. Quantized activations magnify llama.cpp's rounding."""
        if self.backend == "native":
            np.testing.assert_array_equal(actual, expected)
        else:
            assert actual.shape == expected.shape
            assert distance(actual, expected) < (0.15 if self.model == "smollm" else 0.01)


def distance(actual, expected):
    """The worst row's error, relative to its spread."""
    return ((actual - expected).std(axis=-1) / expected.std(axis=-1)).max()


def feed(runner, sequence, tokens, draft=0):
    """The logits after each token."""
    size = min(runner.batch_size, runner.max_outputs)
    chunks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return np.concatenate([runner.step([Feed(sequence, chunk, len(chunk), draft)]).copy() for chunk in chunks])


def alone(runner, tokens, adapters=None):
    sequence = runner.create(adapters or {})
    logits = feed(runner, sequence, tokens)
    runner.free(sequence)
    return logits


@pytest.fixture(scope="module", params=CASES)
def case(request, tiny_model):
    backend, model = request.param
    path = request.getfixturevalue("smollm_path") if model == "smollm" else tiny_model(model)
    device = "cpu" if backend == "native" else os.environ.get("INGLE_TEST_DEVICE", "cpu")
    return Case(backend, model, path, Settings(threads=1, context_length=CONTEXT, batch_size=BATCH, device=device))


@pytest.fixture(scope="module")
def backend(case):
    with case.warm() as backend:
        yield backend


@pytest.fixture
def runner(backend):
    with closing(backend.activate()) as runner:
        yield runner


@pytest.fixture(scope="module")
def expected(backend):
    with closing(backend.activate()) as runner:
        return alone(runner, TOKENS[:48])


@pytest.fixture
def tiny(case):
    if case.model == "smollm":
        pytest.skip("the small files cover this")
    return case


def test_limits_and_shapes_are_as_described(case, runner, expected):
    description = case.describe()
    assert description.generates
    assert description.weight_bytes > case.path.stat().st_size / 4
    assert (runner.context_length, runner.batch_size) == (CONTEXT, BATCH)
    assert expected.shape == (48, description.vocab_size)
    assert expected.dtype == np.float32
    assert runner.step([Feed(runner.create({}), TOKENS[:3], 0)]).shape == (0, description.vocab_size)


def test_the_real_model_knows_a_fact(case, runner):
    if case.model != "smollm":
        pytest.skip("random weights know nothing")
    with ModelFile(case.path) as file:
        tokenizer = registry.load_tokenizer(registry.find(case.backend), file)
    logits = alone(runner, tokenizer.encode("The capital of France is"))
    assert tokenizer.decode([int(logits[-1].argmax())]) == " Paris"


def test_logits_depend_on_earlier_tokens(runner, expected):
    assert distance(alone(runner, OTHER[:20] + TOKENS[20:24])[20:], expected[20:24]) > 0.2


def test_chunking_and_batch_mates_change_nothing(case, runner, expected):
    first, second = runner.create({}), runner.create({})
    logits = runner.step([Feed(second, OTHER[:7], 2), Feed(first, TOKENS[:30], 3)]).copy()
    case.assert_same(logits[2:], expected[27:30])
    case.assert_same(logits[:2], alone(runner, OTHER[:7])[5:])
    for position in range(30, 34):
        logits = runner.step([Feed(first, [TOKENS[position]], 1), Feed(second, OTHER[:2], 0)])
        case.assert_same(logits, expected[position : position + 1])


def test_a_fork_and_its_source_are_independent(case, runner, expected):
    source = runner.create({})
    feed(runner, source, TOKENS[:25])
    diverging, following = runner.fork(source, 25), runner.fork(source, 25)
    feed(runner, diverging, OTHER[:9])
    case.assert_same(feed(runner, source, TOKENS[25:30]), expected[25:30])
    runner.free(source)
    case.assert_same(feed(runner, following, TOKENS[25:34]), expected[25:34])


def test_fork_and_trim_return_to_a_checkpoint(case, runner, expected):
    sequence = runner.create({})
    feed(runner, sequence, TOKENS[:21])
    runner.checkpoint(sequence)
    feed(runner, sequence, OTHER[:24])
    assert 21 <= runner.reachable(sequence, 30) <= 30
    assert runner.reachable(sequence, 21) == 21
    case.assert_same(feed(runner, runner.fork(sequence, 21), TOKENS[21:26]), expected[21:26])
    runner.trim(sequence, 21)
    case.assert_same(feed(runner, sequence, TOKENS[21:30]), expected[21:30])


@pytest.mark.parametrize("asked", [0, 13, 40])
def test_whatever_is_reachable_is_right(case, runner, expected, asked):
    sequence = runner.create({})
    feed(runner, sequence, TOKENS[:40])
    length = runner.reachable(sequence, asked)
    assert length == asked or (length == 0 and case.model in ("mamba", "jamba"))
    runner.trim(sequence, length)
    case.assert_same(feed(runner, sequence, TOKENS[length : length + 6]), expected[length : length + 6])


@pytest.mark.parametrize("accepted", [0, 2])
def test_a_rejected_draft_leaves_no_trace(case, runner, expected, accepted):
    sequence = runner.create({})
    feed(runner, sequence, TOKENS[:20])
    kept = 21 + accepted
    feed(runner, sequence, TOKENS[20:kept] + OTHER[: 4 - accepted], draft=4)
    assert runner.reachable(sequence, kept) == kept
    runner.trim(sequence, kept)
    case.assert_same(feed(runner, sequence, TOKENS[kept:30]), expected[kept:30])


def test_a_snapshot_continues_in_another_runner(case, backend, runner, expected):
    with closing(backend.activate()) as earlier:
        sequence = earlier.create({})
        feed(earlier, sequence, TOKENS[:37])
        snapshot = earlier.snapshot(sequence)
        assert earlier.fingerprint == runner.fingerprint
    feed(runner, runner.create({}), OTHER[:5])
    for damaged, length in [(snapshot[:-9], 37), (b"", 37), (snapshot, 200)]:
        with pytest.raises(ModelFileError):
            runner.restore(damaged, length, {})
    case.assert_same(feed(runner, runner.restore(snapshot, 37, {}), TOKENS[37:42]), expected[37:42])


def test_another_file_has_another_fingerprint(tiny, runner, tmp_path):
    other = replace(tiny, path=tiny_files.write_model(tmp_path / "other.gguf", tiny.model, "falcon"))
    with other.active() as other_runner:
        assert other_runner.fingerprint != runner.fingerprint


def test_bad_calls_are_refused_and_change_nothing(case, runner, expected):
    sequence, freed = runner.create({}), runner.create({})
    runner.free(freed)
    feed(runner, sequence, TOKENS[:10])
    good = Feed(sequence, [5], 1)
    for feeds in (
        [],
        [good, good],
        [good, Feed(freed, [5], 1)],
        [Feed(sequence, [], 0)],
        [Feed(sequence, [5], 2)],
        [Feed(sequence, [5, -1], 1)],
        [Feed(sequence, [expected.shape[1]], 1)],
        [Feed(sequence, TOKENS[: BATCH + 1], 1)],
    ):
        with pytest.raises(InvalidRequestError):
            runner.step(feeds)
    for length in (-1, 11):
        for call in (runner.fork, runner.trim):
            with pytest.raises(InvalidRequestError):
                call(sequence, length)
    with pytest.raises(InvalidRequestError, match="absent"):
        runner.create({"absent": 1.0})
    case.assert_same(feed(runner, sequence, TOKENS[10:14]), expected[10:14])


def test_one_full_context_fits_and_no_more(tiny):
    with tiny.active(cache_bytes=max(1, tiny.describe().cache_bytes_per_token) * CONTEXT) as runner:
        sequence = runner.create({})
        assert np.isfinite(feed(runner, sequence, TOKENS)).all()
        with pytest.raises(ContextLengthError, match=str(CONTEXT)):
            runner.step([Feed(sequence, [5], 1)])


def test_a_full_cache_changes_nothing_and_recovers(tiny, expected):
    with tiny.active(cache_bytes=max(1, tiny.describe().cache_bytes_per_token) * CONTEXT * 2) as runner:
        sequence, others = runner.create({}), []
        feed(runner, sequence, TOKENS[:10])
        with pytest.raises(CacheFull):
            for _ in range(1000):
                others.append(runner.create({}))
                runner.step([Feed(sequence, OTHER[:1], 0, draft=1), Feed(others[-1], OTHER[: BATCH - 1], 0)])
                runner.trim(sequence, 10)
        for other in others:
            runner.free(other)
        tiny.assert_same(feed(runner, sequence, TOKENS[10:48]), expected[10:48])


def test_a_context_that_cannot_fit_is_refused(tiny):
    if not tiny.describe().cache_bytes_per_token:
        pytest.skip("recurrent state does not grow with the context")
    with pytest.raises(OutOfMemoryError, match="cache_bytes"), tiny.active(cache_bytes=1000):
        pass


@pytest.mark.parametrize("batch_size", [1, 7])
def test_small_batches_and_more_threads_agree(tiny, expected, batch_size):
    with tiny.active(batch_size=batch_size, threads=2) as runner:
        tiny.assert_same(alone(runner, TOKENS[:16]), expected[:16])


def test_sequences_with_different_adapters_share_a_step(tiny, expected, tmp_path):
    with tiny.active(adapters={"style": tiny_files.write_adapter(tmp_path / "style.gguf", tiny.model)}) as runner:
        choices = [{"style": 1.0}, {}, {"style": 0.5}, {"style": 1.0}, {"style": 0.0}]
        apart = [alone(runner, TOKENS[:12], adapters) for adapters in choices]
        sequences = [runner.create(adapters) for adapters in choices]
        together = runner.step([Feed(sequence, TOKENS[:10], 2) for sequence in sequences])
        tiny.assert_same(together, np.concatenate([logits[8:10] for logits in apart]))
        tiny.assert_same(feed(runner, runner.fork(sequences[2], 10), TOKENS[10:12]), apart[2][10:])
    tiny.assert_same(apart[1], expected[:12])
    tiny.assert_same(apart[4], expected[:12])
    assert min(distance(apart[0], apart[1]), distance(apart[0], apart[2])) > 0.05


def test_embeddings_ignore_their_batch_and_spare_sequences(case, runner, expected):
    sequence = runner.create({})
    feed(runner, sequence, TOKENS[:10])
    texts = [OTHER[:3], TOKENS[: BATCH + 9], OTHER[5:12]]
    together = runner.embed(texts).copy()
    case.assert_same(together, np.concatenate([runner.embed([text]).copy() for text in texts]))
    assert distance(together[0], together[1]) > 0.2
    case.assert_same(feed(runner, sequence, TOKENS[10:14]), expected[10:14])
    with pytest.raises(ContextLengthError):
        runner.embed([[5] * (CONTEXT + 1)])
