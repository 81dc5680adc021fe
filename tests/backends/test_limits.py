import pytest

from ingle.backends import machine
from ingle.backends.limits import plan_cache
from ingle.backends.protocol import Description, Settings
from ingle.base.errors import OutOfMemoryError

MIB = 2**20
MODEL = Description(vocab_size=9, trained_context=400, weight_bytes=0, cache_bytes_per_token=MIB, instruction_set=None)


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    monkeypatch.setattr(machine, "physical_bytes", lambda *_: 1000 * MIB)


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ({}, (400, 500)),
        ({"cache_bytes": 100 * MIB}, (100, 100)),
        ({"context_length": 64}, (64, 500)),
        ({"context_length": 900}, (900, 900)),
    ],
)
def test_the_context_and_the_pool(settings, plan):
    assert plan_cache(Settings(threads=1, **settings), MODEL) == plan


def test_a_context_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(OutOfMemoryError, match=r"2000 tokens.*2,000.0 MiB.*1,000.0 MiB.*lower context_length"):
        plan_cache(Settings(threads=1, context_length=2000), MODEL)
