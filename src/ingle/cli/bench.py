"""`ingle bench`"""

from typing import Annotated

from cyclopts import Parameter, validators

from ingle.api import speed
from ingle.cli import terminal
from ingle.cli.flags import NO_MODEL_FLAGS, ModelFlags, Source, Switch

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def bench(
    model: Source,
    /,
    *,
    prompt_tokens: Count = 512,
    tokens: Count = 128,
    rounds: Count = 3,
    json: Switch = False,
    config: ModelFlags = NO_MODEL_FLAGS,
) -> None:
    """Measure a model's speed here, beside this machine's limits.

    Parameters
    ----------
    prompt_tokens
        The length of the prompt to read.
    tokens
        How many tokens to generate, without speculation.
    rounds
        The best of this many counts.
    json
        Print one JSON object.
    """
    with config.open(model, speculate=False) as opened:
        ceilings = speed.machine_ceilings(opened.info.threads)
        opened.warm()
        opened.activate()
        limits, info = speed.limits(opened, ceilings, tokens // 2), opened.info
        prefill = max(speed.prefill_rate(opened, prompt_tokens) for _ in range(rounds))
        decode = max(speed.decode_rate(opened, tokens) for _ in range(rounds))
    if json:
        rates = {"prefill": prefill, "prefill_limit": limits.prefill, "decode": decode, "decode_limit": limits.decode}
        terminal.say_json(rates | ceilings._asdict() | {"threads": info.threads, "backend": info.backend})
        return
    terminal.say(f"{info.name}: {info.backend} backend, {info.instruction_set or info.device}, {info.threads} threads")
    for work, rate, limit, ceiling in (
        (f"prefill {prompt_tokens}", prefill, limits.prefill, f"{ceilings.products_per_second / 1e9:,.0f} GMAC/s"),
        (f"decode {tokens}", decode, limits.decode, f"{ceilings.bytes_per_second / 1e9:,.1f} GB/s"),
    ):
        terminal.say(f"{work:13}{rate:9,.1f} tokens/s  {rate / limit:4.0%} of the {limit:,.0f} that {ceiling} allows")
