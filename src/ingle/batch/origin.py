"""What made an answer: the content of the model's files, and the settings that can change what it says."""

import hashlib
import json
from typing import NamedTuple, Self

from ingle import Model, ModelFileError
from ingle.gguf.reader import content_digest
from ingle.loading.config import Config

# Any other setting counts, so that a new one is safe before anybody has thought about it.
_INERT = {
    "threads",
    "batch_size",
    "prefix_cache",
    "speculate",
    "draft",
    "mlock",
    "keep_warm",
    "progress",
    "cache_bytes",
}


class Origin(NamedTuple):
    digest: str
    file_name: str  # all that release 0.1.0 knew of a model

    @classmethod
    def of(cls, model: Model) -> Self:
        """Settings at their defaults are left out, so that adding a setting does not orphan existing outputs."""
        config, info, defaults = model.config, model.info, vars(Config())
        facts = {name: value for name, value in vars(config).items() if name not in _INERT and value != defaults[name]}
        facts |= {
            "model": content_digest(model.path),
            "adapters": {name: content_digest(path) for name, path in config.adapters.items()},
            "backend": info.backend,
            # A context that nobody chose follows the free memory, which is never the same twice.
            "context_length": info.context_length
            if config.context_length or config.cache_bytes
            else info.trained_context,
        }
        return cls(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest(), model.path.name)

    def load(self, model: Model) -> None:
        """Activates a cold model, unless its files were replaced meanwhile, or are others on this node."""
        model.warm()
        if self.of(model).digest != self.digest:
            raise ModelFileError(f"{model.path}, its adapters or its backend differ from those that began this job")
        model.activate()
