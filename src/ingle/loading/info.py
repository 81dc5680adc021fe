"""What a model file is, and how it would run here, from its header alone."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ingle.backends import budgets
from ingle.backends.protocol import Description, Settings
from ingle.base.errors import InvalidRequestError, ModelFileError
from ingle.base.log import logger
from ingle.base.options import Options
from ingle.gguf.metadata import Metadata
from ingle.gguf.reader import ModelFile


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    path: str
    architecture: str
    parameters: int
    file_bytes: int
    tensor_types: Mapping[str, int]  # how many tensors have each type
    has_chat_template: bool
    adapters: tuple[str, ...]
    device: str
    threads: int
    problem: str | None = None  # why it cannot run here; the fields below are then empty
    backend: str | None = None
    instruction_set: str | None = None
    generates: bool = False  # an encoder only embeds
    vocab_size: int = 0
    trained_context: int = 0
    context_length: int = 0
    weight_bytes: int = 0  # in memory once loaded
    cache_bytes_per_token: int = 0
    cache_bytes: int = 0  # the most that all sequences together may take

    @property
    def memory_bytes(self) -> int:
        """What the weights and one full context take."""
        return self.weight_bytes + self.context_length * self.cache_bytes_per_token

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"adapters": list(self.adapters), "memory_bytes": self.memory_bytes}


def describe_file(file: ModelFile, settings: Settings) -> ModelInfo:
    return ModelInfo(
        name=file.metadata.string("general.name", "") or file.path.stem,
        path=str(file.path),
        architecture=file.metadata.string("general.architecture"),
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        file_bytes=file.size,
        tensor_types=dict(Counter(tensor.type.name for tensor in file.tensors.values()).most_common()),
        has_chat_template="tokenizer.chat_template" in file.metadata,
        adapters=tuple(settings.adapters),
        device=settings.device,
        threads=settings.threads,
    )


def with_backend(info: ModelInfo, backend: str, description: Description, settings: Settings) -> ModelInfo:
    per_token = max(description.cache_bytes_per_token, 1)
    budget = settings.cache_bytes or budgets.default_cache_bytes()
    context = settings.context_length or min(description.trained_context, budget // per_token)
    return dataclasses.replace(info, backend=backend, context_length=context, cache_bytes=budget, **vars(description))


def default_options(metadata: Metadata) -> Options:
    """The sampling that the file recommends, over ingle's own defaults."""
    prefix = "general.sampling."
    keys = {key.removeprefix(prefix) for key in metadata if key.startswith(prefix)}
    if lacking := sorted(keys - _SAMPLING_KEYS.keys()):
        logger.warning("the file recommends sampler settings that are not applied: %r", lacking)
    values: dict[str, Any] = {}
    for key in keys & _SAMPLING_KEYS.keys():
        if key in ("top_k", "penalty_last_n"):
            count = metadata.integer(prefix + key)
            values[_SAMPLING_KEYS[key]] = max(count, 0) if key == "top_k" else count  # files write -1 for no top-k
        else:  # stored as float32, in which 0.6 reads 0.60000002
            values[_SAMPLING_KEYS[key]] = float(f"{metadata.number(prefix + key):.7g}")
    try:
        return Options(**values)
    except InvalidRequestError as error:
        raise ModelFileError(f"the model file's {prefix}* keys are out of range: {error}") from error


_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}
