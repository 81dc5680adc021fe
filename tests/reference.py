"""A plain NumPy forward pass of a `llama` file's dequantized weights, which shares no code with ingle."""

import gguf
import numpy as np


def float_logits(path, tokens):
    reader = gguf.GGUFReader(path)
    weights = {t.name.removesuffix(".weight"): gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}

    def setting(name):
        return reader.fields[f"llama.{name}"].contents()

    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + setting("attention.layer_norm_rms_epsilon")) * weights[name]
        )

    count, heads = len(tokens), setting("attention.head_count")
    size = setting("embedding_length") // heads
    angles = np.outer(np.arange(count), setting("rope.freq_base") ** (-np.arange(0, size, 2) / size))
    turns = np.exp(1j * angles).astype(np.complex64)[:, None]
    mask = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def project_heads(x, name, rotated):
        out = (x @ weights[name].T).reshape(count, -1, size)
        out = (out.view(np.complex64) * turns).view(np.float32) if rotated else out
        return out.repeat(heads // out.shape[1], axis=1).swapaxes(0, 1)

    x = weights["token_embd"][tokens]
    for layer in (f"blk.{index}." for index in range(setting("block_count"))):
        h = norm(x, layer + "attn_norm")
        q, k, v = (project_heads(h, f"{layer}attn_{part}", part != "v") for part in "qkv")
        attention = np.exp(log_softmax(q @ k.swapaxes(1, 2) / size**0.5 + mask))
        x = x + (attention @ v).swapaxes(0, 1).reshape(count, -1) @ weights[layer + "attn_output"].T
        h = norm(x, layer + "ffn_norm")
        gate, up = h @ weights[layer + "ffn_gate"].T, h @ weights[layer + "ffn_up"].T
        x = x + (gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up) @ weights[layer + "ffn_down"].T
    return norm(x, "output_norm") @ weights.get("output", weights["token_embd"]).T


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def mean_divergence(exact, found):
    p, q = log_softmax(exact.astype(np.float64)), log_softmax(found.astype(np.float64))
    return float((np.exp(p) * (p - q)).sum(-1).mean())
