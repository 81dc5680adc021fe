"""Small GGUF files, written by the `gguf` package or byte by byte, and small checkpoints."""

import json
import os
import struct

import gguf
import numpy as np
from safetensors.numpy import save_file

BYTE_TOKENS = [character for _, character in sorted(gguf.vocab.bytes_to_unicode().items())]
LLAMA3_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GRANITE_4 = {  # changes to `write_checkpoint`'s config
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
}


def write_gguf(path, keys=None, tensors=None, alignment=None, **writer_options):
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (keys or {}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def raw_gguf(keys=(), tensors=(), data=b"", version=3):
    """`keys` are (name, type and value as bytes); `tensors` are (name, sizes with columns first, type id, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join(string(name) + value for name, value in keys)
    for name, sizes, kind, offset in tensors:
        header += string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
    return header + bytes(-len(header) % 32) + data


def bpe_keys(merges=("h e", "l l", "he ll", "hell o"), control=("<s>", "<|im_end|>"), user=("<tool>",), **more):
    """Ids 0 to 255 are the bytes; then come the merges' results, the control tokens and the user-defined ones."""
    normal = BYTE_TOKENS + [merge.replace(" ", "") for merge in merges]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*normal, *control, *user],
        "token_type": [1] * len(normal) + [3] * len(control) + [4] * len(user),
        "merges": list(merges),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items() if value is not None}


def tokenizer_json(rule=LLAMA3_RULE, **model):
    split = {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}
    added = [("<s>", True), ("<stop>", True), ("<halt>", True), ("<think>", False)]
    return {
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate([*BYTE_TOKENS, "he"])}, "merges": [["h", "e"]]}
        | model,
        "added_tokens": [{"id": 257 + i, "content": text, "special": s} for i, (text, s) in enumerate(added)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel", "use_regex": False}]},
    }


def write_checkpoint(folder, model_type="llama", layers=2, **changes):
    """Four heads of 16 and two KV heads. Returns the config and the tensors."""
    config = {
        "model_type": model_type,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "vocab_size": 264,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    } | changes
    layer = {"input_layernorm.weight": (64,), "post_attention_layernorm.weight": (64,)}
    layer |= {f"self_attn.{n}_proj.weight": (rows, 64) for n, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    if shared := config.get("shared_intermediate_size"):
        layer |= {"shared_mlp.input_linear.weight": (2 * shared, 64), "shared_mlp.output_linear.weight": (64, shared)}
    else:
        layer |= {"mlp.gate_proj.weight": (80, 64), "mlp.up_proj.weight": (80, 64), "mlp.down_proj.weight": (64, 80)}
    if config.get("mlp_bias"):
        layer |= {"mlp.gate_proj.bias": (80,), "mlp.up_proj.bias": (80,), "mlp.down_proj.bias": (64,)}
    if model_type == "qwen2" or config.get("attention_bias"):
        layer |= {f"self_attn.{n}_proj.bias": (rows,) for n, rows in zip("qkv", (64, 32, 32), strict=True)}
    if config.get("attention_bias"):
        layer |= {"self_attn.o_proj.bias": (64,)}
    if model_type == "qwen3":
        layer |= {"self_attn.q_norm.weight": (16,), "self_attn.k_norm.weight": (16,)}
    shapes = {"model.embed_tokens.weight": (264, 64), "model.norm.weight": (64,), "lm_head.weight": (264, 64)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    random = np.random.RandomState(0)  # whose stream NumPy never changes, which recordings rely on
    tensors = {n: np.float32(random.normal("norm" in n, 0.2, shape)) for n, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer_json())
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "<stop>", "chat_template": "{{ messages }}"}
    write_json(folder / "tokenizer_config.json", settings)
    return config, tensors


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def overwrite_unseen(path, offset, data):
    """Changes some bytes in place, and puts the modification time back."""
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
