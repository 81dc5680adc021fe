"""Keeps the served models within a memory budget."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

from ingle import Model, OutOfMemoryError, State
from ingle.wire.failures import Refusal


class _Slot:
    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self.model = model
        self.warm_bytes = model.info.weight_bytes
        self.active_bytes = model.info.weight_bytes + model.info.cache_bytes
        self.admitting = False  # active, and not chosen for eviction
        self.users = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.last_used = 0.0
        self.reader = ThreadPoolExecutor(1, "ingle-reader")

    @property
    def bytes(self) -> int:
        return {State.COLD: 0, State.WARM: self.warm_bytes, State.ACTIVE: self.active_bytes}[self.model.state]


class Served(NamedTuple):
    name: str
    model: Model


class ModelPool:
    """An active model counts as its weights and its whole KV cache, and a warm one as its weights.

    Several names may stand for one model; the first is the one listed.
    """

    def __init__(self, models: Mapping[str, Model], memory_bytes: float) -> None:
        self._budget = memory_bytes
        self._names = dict(models)
        self._slots: dict[Model, _Slot] = {}
        self._changing = asyncio.Lock()  # first come, first served, so a busy model cannot starve a waiting one
        self._loader = ThreadPoolExecutor(1, "ingle-loader")
        for name, model in models.items():
            slot = self._slots.setdefault(model, _Slot(name, model))
            if slot.active_bytes > memory_bytes:
                raise OutOfMemoryError(
                    f"{name} needs {slot.warm_bytes:,} bytes for weights and {model.info.cache_bytes:,} for its cache, "
                    f"but the memory budget is {memory_bytes:,}; raise the budget or lower cache_bytes"
                )

    @property
    def served(self) -> list[Served]:
        return [Served(slot.name, slot.model) for slot in self._slots.values()]

    def find(self, name: str | None) -> Served:
        """A request may leave out the name when there is no choice."""
        if name is None and len(self._slots) == 1:
            return self.served[0]
        if name is None or name not in self._names:
            problem = "the request names no model" if name is None else f"the model {name[:200]!r} is not served"
            choices = ", ".join(served.name for served in self.served)
            raise Refusal(400 if name is None else 404, "model_not_found", f"{problem}; this server has: {choices}")
        return Served(name, self._names[name])

    async def read_tokenizer(self, model: Model) -> None:
        """A cold model's tokenizer comes from disk, and only after any load that is under way."""
        if model.state is State.COLD:
            await asyncio.wrap_future(self._slots[model].reader.submit(lambda: model.tokenizer))

    @asynccontextmanager
    async def lease(self, model: Model) -> AsyncIterator[None]:
        """The model is active throughout the block."""
        slot = self._slots[model]
        if not (slot.admitting and model.state is State.ACTIVE):
            async with self._changing:
                await self._change(lambda: None)  # a change whose request has left may still be under way
                await self._make_room(slot)
                await self._change(model.warm)
                await self._change(model.activate)
                slot.admitting = True
        slot.users += 1
        slot.idle.clear()
        try:
            yield
        finally:
            slot.users -= 1
            slot.last_used = time.monotonic()
            if not slot.users:
                slot.idle.set()

    async def close(self) -> None:
        for model in self._slots:
            await self._change(model.unload)

    async def _change(self, change: Callable[[], None]) -> None:
        """Changes run one at a time. A cancelled wait ends at once, and leaves a running change to finish."""
        await asyncio.wrap_future(self._loader.submit(change))

    async def _make_room(self, wanted: _Slot) -> None:
        others = [slot for slot in self._slots.values() if slot is not wanted]
        while wanted.active_bytes + sum(slot.bytes for slot in others) > self._budget:
            victim = min((slot for slot in others if slot.bytes), key=_eviction_order)
            victim.admitting = False
            await victim.idle.wait()
            model = victim.model
            stays_warm = model.config.keep_warm and model.state is State.ACTIVE
            await self._change(model.deactivate if stays_warm else model.unload)


def _eviction_order(slot: _Slot) -> tuple[bool, bool, float]:
    """Warm weights go only when no active model is left to evict. Idle before busy, then least recently used."""
    return slot.model.state is State.WARM, slot.users > 0, slot.last_used
