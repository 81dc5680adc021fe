"""Seeded random-weight GGUF files for every family, with the tensor names and keys that llama.cpp reads.

Scores spread widely, norm weights are far from 1 and states decay slowly, so that a wrong rope, norm, gate or state
moves the logits by far more than rounding does.
"""

import zlib
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 263
    context: int = 512
    layers: int = 4
    width: int = 96
    hidden: int = 160
    heads: int = 6
    key_heads: int = 2
    head_size: int = 32
    window: int = 70
    experts: int = 7
    experts_used: int = 3
    expert_hidden: int = 32
    state_size: int = 64
    state_heads: int = 4
    state_key_heads: int = 2
    per_layer_width: int = 32


def noise(name, *shape):
    """`RandomState` is frozen, so recorded results hold for every release of NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


class Sketch:
    """A file before it is written. `tensors` holds arrays, and for matrices a (shape, gain) to be filled in."""

    def __init__(self, architecture, sizes, tied=False):
        self.architecture, self.sizes, self.prefix = architecture, sizes, ""
        self.keys, self.tensors = {}, {}
        self.set(block_count=sizes.layers, context_length=sizes.context, embedding_length=sizes.width)
        self.set(feed_forward_length=sizes.hidden)
        self.set("attention", head_count=sizes.heads, head_count_kv=sizes.key_heads, layer_norm_rms_epsilon=1e-5)
        self.set("attention", key_length=sizes.head_size, value_length=sizes.head_size)
        self.set("rope", freq_base=5000.0)
        self.matrix("token_embd", sizes.vocabulary, sizes.width, gain=1 if tied else sizes.width**0.5)
        self.norms("output_norm")
        if not tied:
            self.matrix("output", sizes.vocabulary, sizes.width)

    def set(self, group="", /, **values):
        self.keys |= {".".join(filter(None, (self.architecture, group, key))): value for key, value in values.items()}

    def layers(self):
        for index in range(self.keys[f"{self.architecture}.block_count"]):
            self.prefix = f"blk.{index}."
            yield index
        self.prefix = ""

    def vector(self, name, *shape, mean=0.0, spread=0.3):
        self.tensors[self.prefix + name] = mean + spread * noise(self.prefix + name, *shape)

    def norms(self, *names, width=None, mean=1.0):
        for name in names:
            self.vector(f"{name}.weight", width or self.sizes.width, mean=mean)

    def matrix(self, name, *shape, gain=1.0, bias=False):
        self.tensors[f"{self.prefix}{name}.weight"] = shape, gain
        if bias:
            self.vector(f"{name}.bias", *shape[:-1])

    def attention(self, bias=False, output_bias=False, fused=False, head_norms=0.0, gated=False, size=None):
        sizes, size = self.sizes, size or self.sizes.head_size
        heights = {"q": sizes.heads * size * (1 + gated), "k": sizes.key_heads * size, "v": sizes.key_heads * size}
        for name, height in ({"qkv": sum(heights.values())} if fused else heights).items():
            self.matrix(f"attn_{name}", height, sizes.width, gain=1.3, bias=bias)
        self.matrix("attn_output", sizes.width, sizes.heads * size, bias=output_bias)
        if head_norms:
            self.norms("attn_q_norm", "attn_k_norm", width=size, mean=head_norms)

    def feed_forward(self, suffix="", hidden=None, stack=(), fused=None, bias=False, gain=1.0):
        hidden, width = hidden or self.sizes.hidden, self.sizes.width
        for name, height in ({fused: 2 * hidden} if fused else {"gate": hidden, "up": hidden}).items():
            self.matrix(f"ffn_{name}{suffix}", *stack, height, width, bias=bias, gain=gain)
        self.matrix(f"ffn_down{suffix}", *stack, width, hidden, bias=bias, gain=gain**-2)

    def experts(self, **options):
        sizes = self.sizes
        self.set(expert_count=sizes.experts, expert_used_count=sizes.experts_used)
        self.set(expert_feed_forward_length=sizes.expert_hidden)
        self.matrix("ffn_gate_inp", sizes.experts, sizes.width, gain=2, bias=options.get("bias", False))
        self.feed_forward("_exps", sizes.expert_hidden, (sizes.experts,), **options)

    def yarn(self, **keys):
        self.set("rope.scaling", type="yarn", factor=4.0, original_context_length=self.sizes.context // 4, **keys)

    def rope_factors(self, name, pairs):
        self.tensors[f"rope_{name}.weight"] = 1 + np.abs(noise(name, pairs))

    def write(self, path, fill=None):
        """`fill(name, shape, gain)` gives a matrix's data and its GGML type."""
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, tensor in self.tensors.items():
            data, kind = (fill or _floats)(name, *tensor) if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _floats(name, shape, gain):
    return noise(name, *shape) * np.float32(gain / shape[-1] ** 0.5), None


def _plain(architecture, sizes, tied=False, experts=False, feed_forward=(), norms=("ffn_norm",), **attention):
    sketch = Sketch(architecture, sizes, tied)
    for _ in sketch.layers():
        sketch.norms("attn_norm", *norms)
        sketch.attention(**attention)
        (sketch.experts if experts else sketch.feed_forward)(**dict(feed_forward))
    return sketch


def llama(sizes):
    sketch = _plain("llama", sizes, bias=True, output_bias=True, feed_forward={"bias": True})
    sketch.rope_factors("freqs", sizes.head_size // 2)
    return sketch


def llama_experts(sizes):
    sketch = _plain("llama", sizes, experts=True)
    sketch.set(feed_forward_length=sizes.expert_hidden)
    sketch.set("rope.scaling", type="linear", factor=2.0)
    return sketch


def qwen2(sizes):
    sketch = _plain("qwen2", sizes, bias=True, size=sizes.width // sizes.heads)
    del sketch.keys["qwen2.attention.key_length"], sketch.keys["qwen2.attention.value_length"]
    return sketch


def qwen3(sizes):
    sketch = _plain("qwen3", sizes, tied=True, head_norms=1.3)
    sketch.yarn()
    return sketch


def qwen3_scaled(sizes):
    """The factors for whole matrices that NVFP4 files carry."""
    sketch = _plain("qwen3moe", sizes, experts=True, head_norms=1.3)
    for _ in sketch.layers():
        for name in ("attn_v", "attn_output", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
            for suffix in ("scale", "input_scale"):
                sketch.vector(f"{name}.{suffix}", sizes.experts if name.endswith("exps") else 1, mean=1.0)
    return sketch


def qwen35(sizes, architecture="qwen35", joined=False):
    sketch, pairs = Sketch(architecture, sizes), sizes.head_size // 8
    heads, size = sizes.state_heads, sizes.state_size
    inner, channels = heads * size, (heads + 2 * sizes.state_key_heads) * size
    sketch.set("ssm", conv_kernel=4, inner_size=inner, state_size=size, time_step_rank=heads)
    sketch.set("ssm", group_count=sizes.state_key_heads)
    sketch.set("rope", dimension_count=2 * pairs, dimension_sections=[(pairs + 2 - i) // 3 for i in range(3)] + [0])
    if joined:  # with the last layer recurrent, a fourth section of the rope, and a layer for drafting
        sketch.set(full_attention_interval=3, block_count=sizes.layers + 1, nextn_predict_layers=1)
        sketch.set("rope", dimension_sections=[1, 0, 1, 2])
    for index in sketch.layers():
        sketch.norms("attn_norm", "post_attention_norm")
        if index == sizes.layers:
            sketch.norms("nextn.enorm", "nextn.hnorm")
            sketch.matrix("nextn.eh_proj", sizes.width, 2 * sizes.width)
        if index == sizes.layers or (index + 1) % (3 if joined else 4) == 0:
            sketch.attention(head_norms=1.3, gated=True)
        else:
            apart = {"attn_qkv": channels, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}
            for name, height in (
                {"attn_qkv_gate": channels + inner, "ssm_beta_alpha": 2 * heads} if joined else apart
            ).items():
                sketch.matrix(name, height, sizes.width)
            sketch.vector("ssm_conv1d.weight", channels, 4, spread=0.5)
            sketch.vector("ssm_dt.bias", heads)
            sketch.tensors[f"{sketch.prefix}ssm_a"] = -np.geomspace(0.003, 1, heads, dtype=np.float32)
            sketch.norms("ssm_norm", width=size)
            sketch.matrix("ssm_out", sizes.width, inner)
        if architecture == "qwen35":
            sketch.feed_forward()
        else:
            sketch.experts()
            sketch.set(expert_shared_feed_forward_length=sizes.expert_hidden)
            sketch.feed_forward("_shexp", sizes.expert_hidden)
            sketch.vector("ffn_gate_inp_shexp.weight", sizes.width, spread=sizes.width**-0.5)
    return sketch


def _fold(sketch, names, **keys):
    keys |= {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension", "block_size": 32}
    keys["weight_names"] = [name for name in sketch.tensors if name.split(".")[-2] in names and name.endswith("weight")]
    sketch.keys |= {f"prism.hadamard.{key}": value for key, value in keys.items()}
    return sketch


def qwen3_hadamard(sizes):
    keys = {"version": 2, "tied_output": True, "inverse_weight_names": ["token_embd.weight"], "sign_mode": "identity"}
    return _fold(qwen3(sizes), ("attn_q", "attn_v", "attn_output", "ffn_up", "ffn_down"), **keys)


def qwen35_hadamard(sizes):
    widths = sorted({sizes.width, sizes.expert_hidden, sizes.state_heads * sizes.state_size})
    signs = np.where(noise("signs", sum(widths)) > 0, 1, -1).tolist()
    names = ("output", "attn_qkv", "attn_gate", "ssm_out", "ffn_gate_exps", "ffn_down_exps", "ffn_up_shexp")
    keys = {"version": 1, "gdn_v_grouped": True, "inverse_weight_names": ["token_embd.weight"]}
    return _fold(qwen35(sizes, "qwen35moe"), names, sign_mode="explicit", sign_widths=widths, sign_values=signs, **keys)


def gpt_oss(sizes):
    options = {"bias": True, "gain": 4.0}  # so that some gates pass their limit
    norms = ("post_attention_norm",)
    sketch = _plain("gpt-oss", sizes, experts=True, feed_forward=options, norms=norms, bias=True, output_bias=True)
    for _ in sketch.layers():
        sketch.vector("attn_sinks.weight", sizes.heads, mean=5.0, spread=2.0)
    sketch.set("attention", sliding_window=sizes.window)
    sketch.yarn()
    return sketch


SANDWICH = ("ffn_norm", "post_attention_norm", "post_ffw_norm")


def gemma3(sizes):
    sketch = _plain("gemma3", sizes, tied=True, norms=SANDWICH, head_norms=1.3)
    sketch.set("attention", sliding_window=sizes.window, sliding_window_pattern=3)
    sketch.set("rope.scaling", type="linear", factor=8.0)
    return sketch


def gemma4(sizes, experts=False, small=False):
    """Full layers have larger heads. The small models have embeddings for each layer and share keys and values."""
    sketch, size, shared = Sketch("gemma4", sizes, tied=True), sizes.head_size, sizes.layers // 2 * small
    windowed = [index % 2 == 0 for index in range(sizes.layers)]
    hidden = [sizes.hidden * (1 + (index >= sizes.layers - shared)) for index in range(sizes.layers)]
    key_heads = [sizes.key_heads if small or narrow else 1 for narrow in windowed]
    sketch.set(embedding_length_per_layer_input=sizes.per_layer_width * small, feed_forward_length=hidden)
    sketch.set(final_logit_softcapping=3.0)
    sketch.set("attention", sliding_window=sizes.window, sliding_window_pattern=windowed, shared_kv_layers=shared)
    sketch.set("attention", key_length=2 * size, value_length=2 * size, key_length_swa=size, value_length_swa=size)
    sketch.set("attention", head_count_kv=key_heads)
    sketch.set("rope", dimension_count=2 * size, dimension_count_swa=size, freq_base_swa=500.0)
    sketch.tensors["rope_freqs.weight"] = np.where(np.arange(size) < size // 4, 1, 1e30).astype(np.float32)
    if small:
        sketch.matrix("per_layer_token_embd", sizes.vocabulary, sizes.layers * sizes.per_layer_width, gain=2)
        sketch.matrix("per_layer_model_proj", sizes.layers * sizes.per_layer_width, sizes.width)
        sketch.norms("per_layer_proj_norm", width=sizes.per_layer_width)
    for index in sketch.layers():
        sketch.norms("attn_norm", *SANDWICH)
        sketch.attention(head_norms=0.45, size=size if windowed[index] else 2 * size)
        if not small and not windowed[index]:  # the keys serve as values too
            sketch.matrix("attn_k", 2 * size, sizes.width)
            del sketch.tensors[f"{sketch.prefix}attn_v.weight"]
        sketch.feed_forward(hidden=hidden[index])
        sketch.vector("layer_output_scale.weight", 1, mean=0.7, spread=0.1)
        if experts:
            sketch.experts(fused="gate_up")
            sketch.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
            sketch.vector("ffn_gate_inp.scale", sizes.width, mean=sizes.width**0.5, spread=3.0)
            sketch.vector("ffn_down_exps.scale", sizes.experts, mean=1.0)
        if small:
            sketch.matrix("inp_gate", sizes.per_layer_width, sizes.width)
            sketch.matrix("proj", sizes.width, sizes.per_layer_width)
            sketch.norms("post_norm")
    return sketch


def mistral3(sizes):
    sketch = _plain("mistral3", sizes)
    sketch.yarn(yarn_beta_fast=4.0, yarn_beta_slow=0.5, yarn_log_multiplier=0.6)
    sketch.set("attention", temperature_scale=0.4)
    return sketch


def phi3(sizes):
    size = sizes.width // sizes.heads
    sketch = _plain("phi3", sizes, feed_forward={"fused": "up"}, fused=True, size=size)
    sketch.set("attention", key_length=size, value_length=size, sliding_window=sizes.window)
    sketch.set("rope", dimension_count=size * 3 // 4)
    sketch.set("rope.scaling", original_context_length=sizes.context // 2, attn_factor=1.2)
    for name in ("factors_long", "factors_short"):
        sketch.rope_factors(name, size * 3 // 8)
    return sketch


def glm4(sizes, sections=None):
    sketch = _plain("glm4", sizes, feed_forward={"fused": "up"}, norms=SANDWICH, bias=True)
    sketch.set("rope", dimension_count=sizes.head_size // 2, **({"dimension_sections": sections} if sections else {}))
    return sketch


def granite(sizes, experts=False):
    sketch = _plain("granite", sizes, tied=True, experts=experts)
    sketch.set(logit_scale=0.8, residual_scale=0.6, embedding_scale=12.0)
    sketch.set("attention", scale=0.25)
    if experts:
        sketch.set(feed_forward_length=sizes.expert_hidden, expert_shared_feed_forward_length=sizes.hidden)
        sketch.set("rope.scaling", finetuned=False)
        for _ in sketch.layers():
            sketch.feed_forward("_shexp")
    return sketch


def lfm2(sizes, windowed=False):
    sketch, size = Sketch("lfm2", sizes), sizes.width // sizes.heads
    key_heads = [sizes.key_heads * (index % 4 == 2) for index in range(sizes.layers)]
    sketch.tensors["token_embd_norm.weight"] = sketch.tensors.pop("output_norm.weight")
    sketch.set("shortconv", l_cache=3)
    sketch.set("attention", head_count_kv=key_heads, key_length=size, value_length=size)
    if windowed:
        sketch.set("attention", sliding_window=sizes.window)
    for index in sketch.layers():
        sketch.norms("attn_norm", "ffn_norm")
        sketch.feed_forward()
        if key_heads[index]:
            sketch.attention(head_norms=1.3, size=size)
        else:
            sketch.matrix("shortconv.in_proj", 3 * sizes.width, sizes.width)
            sketch.matrix("shortconv.out_proj", sizes.width, sizes.width)
            sketch.vector("shortconv.conv.weight", sizes.width, 3, spread=0.4)
    return sketch


def bert(sizes):
    sketch, size = Sketch("bert", sizes, tied=True), sizes.width // sizes.heads

    def layer_norm(name):
        sketch.norms(name)
        sketch.vector(f"{name}.bias", sizes.width)

    del sketch.tensors["output_norm.weight"]
    sketch.set(pooling_type=1)
    sketch.set("attention", causal=False, layer_norm_epsilon=1e-12, key_length=size, value_length=size)
    sketch.keys["tokenizer.ggml.token_type_count"] = 2
    sketch.vector("token_types.weight", 2, sizes.width, mean=0.05, spread=0.1)
    sketch.vector("position_embd.weight", sizes.context, sizes.width, spread=0.1)
    layer_norm("token_embd_norm")
    for _ in sketch.layers():
        sketch.attention(bias=True, output_bias=True, size=size)
        sketch.matrix("ffn_up", sizes.hidden, sizes.width, bias=True)
        sketch.matrix("ffn_down", sizes.width, sizes.hidden, bias=True)
        layer_norm("attn_output_norm")
        layer_norm("layer_output_norm")
    return sketch


VARIANTS = {
    "llama": llama,
    "llama-experts": llama_experts,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3-hadamard": qwen3_hadamard,
    "qwen3moe": partial(_plain, "qwen3moe", experts=True, head_norms=1.3),
    "qwen3moe-scaled": qwen3_scaled,
    "qwen35": qwen35,
    "qwen35moe": partial(qwen35, architecture="qwen35moe"),
    "qwen35-joined": partial(qwen35, joined=True),
    "qwen35moe-hadamard": qwen35_hadamard,
    "gpt-oss": gpt_oss,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4-experts": partial(gemma4, experts=True),
    "gemma4-small": partial(gemma4, small=True),
    "mistral3": mistral3,
    "phi3": phi3,
    "smollm3": partial(_plain, "smollm3"),
    "glm4": glm4,
    "glm4-sections": partial(glm4, sections=[2, 2, 1, 1]),
    "granite": granite,
    "granite-experts": partial(granite, experts=True),
    "lfm2": lfm2,
    "lfm2-windowed": partial(lfm2, windowed=True),
    "bert": bert,
}


def sketch_of(variant, sizes=None):
    """With a SentencePiece vocabulary of single bytes."""
    sizes = sizes or Sizes()
    sketch = VARIANTS[variant](sizes)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [f"word{index}" for index in range(sizes.vocabulary - len(tokens))]
    kinds = [2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 259)]
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * len(tokens)}
    vocabulary |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sketch.keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return sketch


def write_model(path, variant):
    return sketch_of(variant).write(path)


def write_adapter(path, variant, rank=5):
    """A LoRA for the embeddings and for most kinds of matrix that the variant has."""
    sketch = sketch_of(variant)
    adapted = (
        "output",
        "attn_q",
        "attn_v",
        "attn_qkv",
        "attn_output",
        "ffn_up",
        "ffn_down",
        "ffn_up_exps",
        "ffn_down_exps",
    )
    base, sketch.tensors = sketch.tensors, {}
    sketch.keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0}
    for name, tensor in base.items():
        if isinstance(tensor, tuple):
            *stack, height, width = tensor[0]
            if name == "token_embd.weight" and "output.weight" in base:
                shapes = (height, rank), (width, rank)
            elif name.split(".")[-2] in adapted:
                shapes = (*stack, rank, width), (*stack, height, rank)
            else:
                continue
            sketch.tensors |= {f"{name}.lora_{side}": (shape, 1.0) for side, shape in zip("ab", shapes, strict=True)}
    return sketch.write(path)
