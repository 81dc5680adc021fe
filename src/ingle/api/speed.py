"""How fast a model runs here, and how fast this machine could run it at best."""

import math
import random
import time
from dataclasses import dataclass

from ingle.api.model import Model
from ingle.backends.limits import require_memory
from ingle.devices.cpu.ceilings import READ_BYTES, Ceilings, measure_ceilings
from ingle.gguf.reader import ModelFile

__all__ = ["Ceilings", "Limits", "decode_rate", "limits", "machine_ceilings", "prefill_rate", "random_prompt"]


@dataclass(frozen=True)
class Limits:
    """In tokens per second."""

    prefill: float  # if nothing but the matrices' multiplications took time
    decode: float  # if nothing but reading the weights and the cache did


def machine_ceilings(threads: int) -> Ceilings:
    require_memory(READ_BYTES, "measuring the speed of memory")
    return measure_ceilings(threads)


def limits(model: Model, ceilings: Ceilings, context: int = 0) -> Limits:
    products, read = 0.0, float(context * model.info.cache_bytes_per_token)
    with ModelFile(model.path) as file:
        prefix = model.info.architecture
        experts = file.metadata.integer(f"{prefix}.expert_count", 0)
        chosen = file.metadata.integer(f"{prefix}.expert_used_count", 0) / max(experts, 1)
        head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        for name, tensor in file.tensors.items():
            share = chosen if "_exps." in name else 1
            if name == head or "_embd" not in name:  # a token reads only one row of an embedding
                read += share * tensor.nbytes
            if name.startswith("blk.") and len(tensor.shape) > 1:
                products += share * math.prod(tensor.shape)
    return Limits(ceilings.products_per_second / max(products, 1), ceilings.bytes_per_second / read)


def random_prompt(model: Model, length: int) -> list[int]:
    """Different each time, so that no cache helps."""
    return random.Random().choices(range(model.tokenizer.vocab_size), k=length)


def prefill_rate(model: Model, tokens: int, after: list[int] | None = None) -> float:
    """Tokens per second from the call to the reply. The tokens `after` which they come should be cached."""
    prompt = (after or []) + random_prompt(model, tokens)
    started = time.perf_counter()
    model.complete(prompt, max_tokens=1)
    return tokens / (time.perf_counter() - started)


def decode_rate(model: Model, tokens: int, after: list[int] | None = None, streams: int = 1) -> float:
    """Tokens per second over all streams, from the call to the last reply, with the model's default sampling."""
    prompts = [(after or []) + random_prompt(model, 1) for _ in range(streams)]
    started = time.perf_counter()
    running = [model.stream_complete(prompt, max_tokens=tokens, ignore_eos=True) for prompt in prompts]
    return sum(stream.reply.usage.completion_tokens for stream in running) / (time.perf_counter() - started)
