"""`ingle info`."""

import dataclasses

from rich.filesize import decimal

from ingle import ModelInfo, OutOfMemoryError
from ingle.backends.limits import SMALLER_WEIGHTS, plan_cache, require_memory
from ingle.backends.protocol import Description, Settings
from ingle.cli import terminal
from ingle.cli.flags import NO_MODEL_FLAGS, ModelFlags, Source, Switch


def info(model: Source, /, *, json: Switch = False, config: ModelFlags = NO_MODEL_FLAGS) -> None:
    """Show what a model is, and whether and how it runs here.

    Args:
        json: Print one JSON object.
    """
    with config.open(model) as cold:
        facts = dataclasses.replace(cold.info, problem=cold.info.problem or _lack_of_memory(cold.info, config))
    if json:
        return terminal.say_json(facts.to_dict())
    rows = {
        "name": facts.name,
        "file": f"{facts.path} ({decimal(facts.file_bytes)})",
        "architecture": facts.architecture,
        "parameters": f"{facts.parameters:,}",
        "tensors": ", ".join(f"{count} {kind}" for kind, count in facts.tensor_types.items()),
        "chat template": "yes" if facts.has_chat_template else "no",
    }
    engine = ", ".join(filter(None, (f"{facts.backend} backend", facts.device, facts.instruction_set)))
    verdict = f"yes{'' if facts.generates else ', for embeddings only'}: {engine}, {facts.threads} threads"
    rows["runs here"] = f"no: {facts.problem}" if facts.problem else verdict
    if facts.backend:
        rows |= {
            "vocabulary": f"{facts.vocab_size:,} tokens",
            "context": f"{facts.context_length:,} tokens (trained for {facts.trained_context:,})",
            "weights": _weights(facts),
            "KV cache": f"{decimal(facts.cache_bytes_per_token)} a token, up to {decimal(facts.cache_bytes)}",
            "memory needed": f"{decimal(facts.memory_bytes)} with one full context",
        }
    return terminal.say("\n".join(f"{label:<15}{' '.join(str(value).split())}" for label, value in rows.items()))


def _weights(facts: ModelInfo) -> str:
    size = f"{decimal(facts.weight_bytes)} in memory"
    if (excess := facts.weight_bytes - facts.file_bytes) <= 0:
        return size
    cause = "packed for the kernels" + (", with the adapters" if facts.adapters else "")
    return f"{size}: {decimal(excess)} ({excess / facts.file_bytes:.1%}) more than the file once {cause}"


def _lack_of_memory(facts: ModelInfo, flags: ModelFlags) -> str | None:
    """The refusal that loading would meet with the memory that is available now."""
    settings = Settings(facts.threads, flags.context_length, flags.cache_bytes, device=flags.device or "cpu")
    description = Description(**{field.name: getattr(facts, field.name) for field in dataclasses.fields(Description)})
    try:
        plan_cache(settings, description)
        if facts.backend == "native":  # others may map the file, or offload it
            require_memory(facts.weight_bytes, "the weights", SMALLER_WEIGHTS)
            if flags.context_length:  # a default one shrinks to what the weights leave
                require_memory(facts.memory_bytes, "the weights and the context", "lower context_length")
    except OutOfMemoryError as error:
        return str(error)
    return None
