"""Divides memory among the KV caches of this process's active models.

A cache takes memory only as it fills, so what the system reports as available includes what other caches were promised.
Every budget has a floor that stays its own. Default budgets also share whatever the floors leave of half the memory.
"""

import os
import weakref

from ingle.backends import machine

_CACHE_SHARE = 0.5  # of the memory: the rest is for the program, and for weights that are yet to be loaded
_ADDRESS_SHARE = 0.25  # a cache reserves addresses for its whole budget once for each of up to three kinds of state

_active: weakref.WeakSet[Budget] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_active.clear)  # an inherited model has no threads, so its cache never grows


class Budget:
    """One cache's `limit`, which any thread may move between `least` and `most` until `release`."""

    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.limit = most
        self.committed = 0  # what the system has given so far; the cache keeps this up to date
        _active.add(self)

    @property
    def floor(self) -> int:
        return max(self.least, self.committed)

    def release(self) -> None:
        _active.discard(self)
        rebalance()


def promised_bytes() -> int:
    """What active caches may still take, and cannot be asked to give up."""
    return sum(budget.floor - budget.committed for budget in list(_active))


def default_cache_bytes() -> int:
    """The most that a cache activated now gets by default."""
    unpromised = max(0, machine.physical_bytes() - promised_bytes())
    return int(min(unpromised * _CACHE_SHARE, machine.reservable_bytes() * _ADDRESS_SHARE))


def rebalance() -> None:
    """Call it after a model has taken or given back memory."""
    budgets = list(_active)
    memory = machine.physical_bytes() + sum(budget.committed for budget in budgets)
    spare = max(0, int(memory * _CACHE_SHARE) - sum(budget.floor for budget in budgets))
    # Those that can use least come first, so that what they leave goes to the others.
    for done, budget in enumerate(sorted(budgets, key=lambda budget: budget.most - budget.floor)):
        floor = budget.floor
        budget.limit = min(budget.most, floor + spare // (len(budgets) - done))
        spare -= budget.limit - floor
