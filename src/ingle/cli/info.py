"""`ingle info`."""

from rich.filesize import decimal

from ingle.cli import terminal
from ingle.cli.flags import NO_MODEL_FLAGS, ModelFlags, Source, Switch


def info(model: Source, /, *, json: Switch = False, config: ModelFlags = NO_MODEL_FLAGS) -> None:
    """Show what a model is, and whether and how it runs here.

    Args:
        json: Print one JSON object.
    """
    with config.open(model) as cold:
        facts = cold.info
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
    if facts.problem:
        rows["runs here"] = f"no: {facts.problem}"
    else:
        engine = ", ".join(filter(None, (f"{facts.backend} backend", facts.device, facts.instruction_set)))
        rows |= {
            "vocabulary": f"{facts.vocab_size:,} tokens",
            "context": f"{facts.context_length:,} tokens (trained for {facts.trained_context:,})",
            "runs here": f"yes{'' if facts.generates else ', for embeddings only'}: {engine}, {facts.threads} threads",
            "weights": f"{decimal(facts.weight_bytes)} in memory",
            "KV cache": f"{decimal(facts.cache_bytes_per_token)} a token, up to {decimal(facts.cache_bytes)}",
            "memory needed": f"{decimal(facts.memory_bytes)} with one full context",
        }
    return terminal.say("\n".join(f"{label:<15}{' '.join(str(value).split())}" for label, value in rows.items()))
