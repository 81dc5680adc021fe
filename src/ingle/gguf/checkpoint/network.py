"""The GGUF description of the network in config.json, and of how its authors say it should be used."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ingle.base.errors import UnsupportedModelError
from ingle.gguf.checkpoint.documents import Config, Keys, read_object, read_text, understanding
from ingle.gguf.checkpoint.families import family_of

MAX_LAYERS = 1024
MAX_HEAD_WIDTH = 1 << 14

_POOLING = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


@dataclass
class Network:
    architecture: str
    layers: int
    head_width: int
    vocab_size: int
    tied_output: bool
    adjacent_pairs: bool  # whether the rows of query and key heads are reordered for the rope
    keys: Keys = field(default_factory=dict)
    derived_tensors: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def read_network(folder: Path) -> Network:
    path = folder / "config.json"
    values = read_object(path)
    family = family_of(Config(values, path))
    values = {**family.defaults, **values}
    architecture, config = family.architecture, Config(values, path)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    network = Network(
        architecture,
        layers=config.size("num_hidden_layers", limit=MAX_LAYERS),
        head_width=config.size("head_dim", width // heads, MAX_HEAD_WIDTH),
        vocab_size=config.size("vocab_size"),
        tied_output=config.flag("tie_word_embeddings", False),
        adjacent_pairs=family.adjacent_pairs,
    )
    keys: Keys = {
        "block_count": network.layers,
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": heads,
        "pooling_type": _pooling(folder) or (_POOLING["mean"] if architecture == "bert" else None),
    }
    if architecture == "bert":
        keys["attention.layer_norm_epsilon"] = config.number("layer_norm_eps", 1e-12)
        keys["attention.causal"] = False
        network.keys["tokenizer.ggml.token_type_count"] = config.size("type_vocab_size", 2)
    else:
        keys["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps", 1e-6)
        keys["attention.head_count_kv"] = config.size("num_key_value_heads", heads)
        keys["attention.key_length"] = keys["attention.value_length"] = network.head_width
        with understanding(path):
            rope = Config({**values, **values.get("rope_scaling", {}), **values.get("rope_parameters", {})}, path)
            keys |= _rope(rope, network)
    keys |= family.own_keys(config)
    network.keys |= {f"{architecture}.{key}": value for key, value in keys.items()} | _sampling(folder)
    return network


def _rope(rope: Config, network: Network) -> Keys:
    kind = rope.string("rope_type", rope.string("type", "default"))
    if kind not in ("default", "llama3", "linear", "yarn") or rope.number("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError(f"a checkpoint with {kind!r} or partial rope cannot be converted")
    base = rope.number("rope_theta", 10000.0)
    keys: Keys = {"rope.freq_base": base, "rope.dimension_count": network.head_width}
    if kind == "llama3":
        network.derived_tensors["rope_freqs.weight"] = _llama3_divisors(rope, base, network.head_width)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        for key in ("attention_factor", "mscale", "mscale_all_dim"):
            if key in rope:
                raise UnsupportedModelError(f"a checkpoint whose YaRN settings include {key} cannot be converted")
        trained = rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))
        keys["rope.scaling.original_context_length"] = trained
        keys["rope.scaling.yarn_beta_fast"] = rope.number("beta_fast", None)
        keys["rope.scaling.yarn_beta_slow"] = rope.number("beta_slow", None)
        keys["rope.scaling.yarn_truncate"] = rope.flag("truncate", None)
    return keys


def _llama3_divisors(rope: Config, base: float, head_width: int) -> NDArray[np.float32]:
    """Slow frequencies are divided by `factor` and fast ones kept. Those between blend the two."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    with np.errstate(all="raise"):
        frequencies = base ** (-np.arange(0, head_width, 2) / head_width)
        turns = frequencies * rope.size("original_max_position_embeddings") / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else 1.0 * (turns > high)
        return np.asarray(1 / (kept + (1 - kept) / rope.number("factor")), np.float32)


def _pooling(folder: Path) -> int | None:
    """How a sentence-transformers checkpoint makes one vector of a text's."""
    path, pooling = folder / "modules.json", None
    with understanding(path):
        for module in json.loads(read_text(path)) if path.exists() else ():
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                settings = read_object(folder / Path(module["path"]).name / "config.json")
                flags = (key for key, on in settings.items() if key.startswith("pooling_mode_") and on)
                mode = settings.get("pooling_mode") or "+".join(key.removeprefix("pooling_mode_") for key in flags)
                if mode not in _POOLING:
                    raise UnsupportedModelError(f"a checkpoint with the pooling {mode!r} cannot be converted")
                pooling = _POOLING[mode]
            elif kind not in ("Transformer", "Normalize"):
                raise UnsupportedModelError(f"a checkpoint with a {kind!r} module cannot be converted")
    return pooling


def _sampling(folder: Path) -> Keys:
    path = folder / "generation_config.json"
    settings = Config(read_object(path, required=False), path)
    keys: Keys = {f"general.sampling.{key}": settings.number(name, None) for name, key in _SAMPLING.items()}
    if "top_k" in settings:  # readers expect this one to be signed
        keys["general.sampling.top_k"] = np.int32(min(max(settings.integer("top_k"), 0), 2**31 - 1))
    return keys
