"""Small random-weight files. Apart from `llama`, they are of architectures that only llama.cpp runs."""

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS, LAYERS, CONTEXT, WINDOW = 64, 128, 2, 2, 1024, 16
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_TOKENS = [chr(byte) for byte in PRINTABLE] + [chr(256 + index) for index in range(256 - len(PRINTABLE))]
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


def write_model(path, architecture, pre_tokenizer="gpt-2", blocks=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(0 if architecture == "mamba" else HEADS)
    writer.add_head_count_kv({"mamba": 0, "jamba": [0, HEADS]}.get(architecture, HEADS))
    (writer.add_layer_norm_eps if architecture == "gpt2" else writer.add_layer_norm_rms_eps)(1e-5)
    if architecture == "gemma2":
        writer.add_sliding_window(WINDOW)
    if architecture == "eurobert":
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    if architecture in ("mamba", "jamba"):
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(HIDDEN)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.NORMAL] * MARKER + [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL])
    writer.add_token_merges(["h e", "l l", "1 2"])
    writer.add_bos_token_id(END)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    if architecture == "gpt2":
        shapes |= {"position_embd.weight": (CONTEXT, WIDTH), "output_norm.bias": (WIDTH,)}
    for layer, block in enumerate(blocks or BLOCKS[architecture]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return _finish(writer, path, shapes)


def write_adapter(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 32.0)
    name, (rows, columns) = ("ssm_out", (WIDTH, HIDDEN)) if architecture == "mamba" else ("ffn_up", (HIDDEN, WIDTH))
    shapes = {f"blk.0.{name}.weight.lora_a": (32, columns), f"blk.0.{name}.weight.lora_b": (rows, 32)}
    return _finish(writer, path, shapes)


def _finish(writer, path, shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):
            values = -0.05 * np.abs(values)  # a slow decay, so that a wrong state shows many tokens later
        elif len(shape) == 1:
            values = 1 + 0.1 * values
        else:
            values /= shape[-1] ** 0.5
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
