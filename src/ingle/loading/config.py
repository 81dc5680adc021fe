"""How a model is loaded and run: the keywords of `ingle.load`."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from ingle.backends import machine
from ingle.backends.protocol import Settings
from ingle.base import checks
from ingle.base.errors import InvalidRequestError
from ingle.chat.dialects import DIALECTS

MAX_THREADS = 1024
MAX_BATCH_SIZE = 1 << 16

type Source = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Config:
    context_length: int | None = None  # None: the trained length, or what `cache_bytes` holds if that is less
    cache_bytes: int | None = None  # None: a share of half the memory, which all active models divide
    threads: int | None = None  # None: the physical cores that this process may use
    batch_size: int | None = None
    prefix_cache: bool = True
    speculate: bool = True
    draft: Source | None = None
    adapters: Mapping[str, Source] = field(default_factory=dict)
    chat_template: str | None = None
    dialect: str | None = None
    backend: str = "auto"
    device: Literal["cpu", "gpu"] = "cpu"
    gpu_layers: int | None = None
    flash_attention: bool | None = None
    mlock: bool = False
    keep_warm: bool = False
    progress: bool = False  # bars on standard error while downloading and converting

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """None asks for the default, and an unknown name is an error."""
        checks.known_names("config key", keywords, [spec.name for spec in dataclasses.fields(cls)])
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                continue
            if name in _RANGES:
                object.__setattr__(self, name, checks.integer(name, value, *_RANGES[name]))
            elif name in ("prefix_cache", "speculate", "flash_attention", "mlock", "keep_warm", "progress"):
                checks.flag(name, value)
            elif name in ("chat_template", "dialect", "backend"):
                checks.text(name, value)
        if self.chat_template not in (None, "chatml") and not re.search("{[{%]", self.chat_template):
            # A path or a family's name would render as itself, with no message in it.
            checks.refuse("chat_template", "Jinja source or 'chatml'", self.chat_template)
        if self.dialect is not None:
            checks.known_names("dialect", [self.dialect], [dialect.name for dialect in DIALECTS])
        if self.device not in ("cpu", "gpu"):
            checks.refuse("device", "'cpu' or 'gpu'", self.device)
        if self.gpu_layers and self.device != "gpu":
            raise InvalidRequestError('gpu_layers needs device="gpu"')
        if self.draft is not None:
            checks.path("draft", self.draft)
            if not self.speculate:
                raise InvalidRequestError("a draft model is of no use with speculate=False")
        adapters = {
            checks.text("each name in adapters", name): checks.path(f"adapters[{name!r}]", path).expanduser().absolute()
            for name, path in checks.mapping("adapters", self.adapters).items()
        }
        object.__setattr__(self, "adapters", adapters)

    def backend_settings(self) -> Settings:
        return Settings(
            threads=self.threads or machine.default_threads(),
            context_length=self.context_length,
            cache_bytes=self.cache_bytes,
            batch_size=self.batch_size,
            adapters={name: Path(path) for name, path in self.adapters.items()},
            device=self.device,
            gpu_layers=self.gpu_layers,
            flash_attention=self.flash_attention,
            mlock=self.mlock,
        )


_RANGES = {
    "context_length": (2,),
    "cache_bytes": (1,),
    "threads": (1, MAX_THREADS),
    "batch_size": (1, MAX_BATCH_SIZE),
    "gpu_layers": (0,),
}
