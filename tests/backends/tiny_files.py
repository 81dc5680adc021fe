"""Small random-weight files. Apart from `llama`, they are of architectures that only llama.cpp runs."""

import numpy as np

from tests.gguf.files import BYTE_TOKENS, write_gguf

WIDTH, HIDDEN, HEADS, LAYERS, CONTEXT, WINDOW = 64, 128, 2, 2, 1024, 16
TOKENS = [*BYTE_TOKENS, "he", "ll", "12", "<tool_call>", "<|end|>"]
MARKER, END = len(TOKENS) - 2, len(TOKENS) - 1

ATTENTION = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
FEED_FORWARD = {"ffn_up.weight": (HIDDEN, WIDTH), "ffn_down.weight": (WIDTH, HIDDEN)}
GATED = {**FEED_FORWARD, "ffn_gate.weight": (HIDDEN, WIDTH), "ffn_norm.weight": (WIDTH,), "attn_norm.weight": (WIDTH,)}
MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (2 * HIDDEN, WIDTH),
    "ssm_conv1d.weight": (HIDDEN, 4),
    "ssm_conv1d.bias": (HIDDEN,),
    "ssm_x.weight": (4 + 2 * 16, HIDDEN),
    "ssm_dt.weight": (HIDDEN, 4),
    "ssm_dt.bias": (HIDDEN,),
    "ssm_a": (HIDDEN, 16),
    "ssm_d": (HIDDEN,),
    "ssm_out.weight": (WIDTH, HIDDEN),
}
MAMBA_NORMS = {"ssm_dt_norm.weight": (4,), "ssm_b_norm.weight": (16,), "ssm_c_norm.weight": (16,)}
GEMMA_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
GPT2 = FEED_FORWARD | {"attn_qkv.weight": (3 * WIDTH, WIDTH), "attn_output.weight": (WIDTH, WIDTH)}
GPT2 |= {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
GPT2 |= {name.replace("weight", "bias"): shape[:1] for name, shape in GPT2.items()}
BLOCKS = {
    "gpt2": [GPT2] * LAYERS,  # learned positions
    "llama": [ATTENTION | GATED] * LAYERS,
    "gemma2": [ATTENTION | GATED | GEMMA_NORMS] * LAYERS,  # a sliding window
    "mamba": [MAMBA] * LAYERS,  # recurrent
    "jamba": [MAMBA | MAMBA_NORMS | GATED, ATTENTION | GATED],  # recurrent, then attention
    "eurobert": [ATTENTION | GATED] * LAYERS,  # an encoder
}

SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": HIDDEN, "ssm.state_size": 16, "ssm.time_step_rank": 4}
COMMON = {
    "block_count": LAYERS,
    "context_length": CONTEXT,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
PARTICULAR = {
    "gpt2": {"attention.layer_norm_epsilon": 1e-5},
    "gemma2": {"attention.sliding_window": WINDOW},
    "mamba": SSM | {"attention.head_count": 0},
    "jamba": SSM | {"attention.head_count_kv": [0, HEADS]},
    "eurobert": {"pooling_type": 1},
}
VOCABULARY = {
    "model": "gpt2",
    "tokens": TOKENS,
    "token_type": [1] * MARKER + [4, 3],  # normal, user-defined, control
    "merges": ["h e", "l l", "1 2"],
    "bos_token_id": END,
    "eos_token_id": END,
    "add_bos_token": False,
}


def write_model(path, architecture, pre_tokenizer="gpt-2", blocks=None):
    keys = {f"{architecture}.{key}": value for key, value in (COMMON | PARTICULAR.get(architecture, {})).items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in (VOCABULARY | {"pre": pre_tokenizer}).items()}
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    if architecture == "gpt2":
        shapes |= {"position_embd.weight": (CONTEXT, WIDTH), "output_norm.bias": (WIDTH,)}
    for layer, block in enumerate(blocks or BLOCKS[architecture]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return _write(path, architecture, keys, shapes)


def write_adapter(path, architecture):
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 32.0}
    name, (rows, columns) = ("ssm_out", (WIDTH, HIDDEN)) if architecture == "mamba" else ("ffn_up", (HIDDEN, WIDTH))
    shapes = {f"blk.0.{name}.weight.lora_a": (32, columns), f"blk.0.{name}.weight.lora_b": (rows, 32)}
    return _write(path, architecture, keys, shapes)


def _write(path, architecture, keys, shapes):
    random = np.random.default_rng(0)
    tensors = {name: _weights(name, random.standard_normal(shape, np.float32)) for name, shape in shapes.items()}
    return write_gguf(path, {"general.architecture": architecture} | keys, tensors)


def _weights(name, noise):
    if name.endswith("ssm_a"):
        return -0.05 * np.abs(noise)  # a slow decay, so that a wrong state shows many tokens later
    return 1 + 0.1 * noise if noise.ndim == 1 else noise / noise.shape[-1] ** 0.5
