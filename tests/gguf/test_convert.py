import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ingle.base.errors import InvalidRequestError, ModelFileError, UnsupportedModelError
from ingle.gguf.convert import TYPES, convert
from ingle.gguf.header import read_metadata
from ingle.text.tokenizer import Tokenizer
from tests.gguf.files import GRANITE_4, LLAMA3_RULE, tokenizer_json, write_checkpoint, write_json

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_RULE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tiny"


def converted(folder, kind="F32"):
    out = folder.parent / "out.gguf"
    convert(folder, out, kind)
    return out


def tensors_of(path):
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


def frequencies_of(config):
    """As transformers defines them, with the factor that YaRN puts on sines and cosines."""
    rope, base = config.get("rope_scaling", {}), config["rope_theta"]
    frequencies = base ** (-np.arange(8) / 8)
    if rope is LLAMA3_ROPE:
        wavelengths = 2 * np.pi / frequencies
        smooth = (64 / wavelengths - 1) / 3
        between = (1 - smooth) * frequencies / 8 + smooth * frequencies
        return np.select([wavelengths < 16, wavelengths > 64], [frequencies, frequencies / 8], between), 1
    if rope is YARN:
        fast, slow = (8 * np.log(64 / (turns * 2 * np.pi)) / np.log(base) for turns in (32, 1))
        low, high = max(np.floor(fast), 0), np.ceil(slow)
        ramp = np.clip((np.arange(8) - low) / (high - low), 0, 1)
        return frequencies * (1 - ramp + ramp / 4), 1 + 0.1 * np.log(4)
    return frequencies, 1


def reference_logits(config, tensors, ids):
    """The checkpoint's own convention: rope pairs a head's first half with its second."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    frequencies, gain = frequencies_of(config)
    turn = gain * np.exp(1j * np.arange(len(ids))[:, None, None] * frequencies)
    x = tensors["model.embed_tokens.weight"][ids]
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{n}_proj").reshape(len(ids), -1, 16) for n in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        q, k = ((t[..., :8] + 1j * t[..., 8:]) * turn for t in (q, k))
        weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k.repeat(2, 1).conj()).real / 4))
        mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + linear(mixed.reshape(len(ids), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head")


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True}),
        ("qwen2", {}),
        ("qwen3", {"rope_scaling": YARN}),
    ],
)
def test_llama_cpp_computes_the_checkpoints_logits(folder, model_type, changes):
    from llama_cpp import Llama

    config, tensors = write_checkpoint(folder, model_type, **changes)
    ids = list(range(10, 250, 5))
    peer = Llama(str(converted(folder)), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    peer.eval(ids)
    np.testing.assert_allclose(peer.scores[: len(ids)], reference_logits(config, tensors, ids), atol=0.05)


def test_llama_heads_are_reordered_to_adjacent_pairs_and_qwen_heads_are_not(folder):
    order = [16 * head + 8 * half + i for head in range(2) for i in range(8) for half in range(2)]
    for model_type, rows in (("llama", order), ("qwen2", range(32))):
        _, source = write_checkpoint(folder, model_type, attention_bias=True)
        result = tensors_of(converted(folder))
        assert len(result) == len(source)
        for part in ("weight", "bias"):
            expected = source[f"model.layers.1.self_attn.k_proj.{part}"][rows]
            np.testing.assert_array_equal(result[f"blk.1.attn_k.{part}"][1], expected)


def test_granites_shared_mlp_is_cut_into_gate_and_up_in_small_chunks(folder, monkeypatch):
    _, source = write_checkpoint(folder, **GRANITE_4)
    monkeypatch.setattr("ingle.gguf.checkpoint.weights._CHUNK_VALUES", 700)
    result, name = tensors_of(converted(folder)), "model.layers.1.shared_mlp.input_linear.weight"
    np.testing.assert_array_equal(result["blk.1.ffn_gate.weight"][1], source[name][:96])
    np.testing.assert_array_equal(result["blk.1.ffn_up.weight"][1], source[name][96:])
    save_file(source | {name: source[name][:-1]}, folder / "model.safetensors")
    with pytest.raises(ModelFileError, match=r"input_linear.*cannot have the shape"):
        converted(folder)


def test_rope_scaling(folder):
    config, _ = write_checkpoint(folder, rope_scaling=LLAMA3_ROPE)
    divisors = tensors_of(converted(folder))["rope_freqs.weight"][1]
    np.testing.assert_allclose(500 ** (-np.arange(8) / 8) / divisors, frequencies_of(config)[0], rtol=1e-6)
    write_checkpoint(folder, "qwen3", rope_theta=None, rope_parameters=YARN | {"rope_theta": 1e6})
    metadata = read_metadata(converted(folder))
    keys = ("freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length")
    assert [metadata[f"qwen3.rope.{key}"] for key in keys] == [1e6, "yarn", 4, 64]


@pytest.mark.parametrize("kind", TYPES)
def test_types(folder, kind):
    _, source = write_checkpoint(folder)
    result = tensors_of(converted(folder, kind.lower()))
    stored, values = result["output.weight"]
    assert stored == ("F16" if kind.startswith("TQ") else kind)  # rows of 64 are not whole ternary blocks
    assert np.abs(values - source["lm_head.weight"]).mean() < 0.025
    assert result["output_norm.weight"][0] == "F32"


def test_bfloat16_shards_in_small_chunks(folder, monkeypatch):
    _, source = write_checkpoint(folder, tie_word_embeddings=True)
    source = {name: values.astype(ml_dtypes.bfloat16) for name, values in source.items()}
    save_file(source, folder / "model.safetensors")
    whole = tensors_of(converted(folder))
    assert "output.weight" not in whole
    np.testing.assert_array_equal(whole["token_embd.weight"][1], source["model.embed_tokens.weight"].astype("f4"))

    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(source)}
    for part in set(places.values()):
        save_file({name: source[name] for name in source if places[name] == part}, folder / part)
    write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    monkeypatch.setattr("ingle.gguf.checkpoint.weights._CHUNK_VALUES", 700)
    np.testing.assert_equal(tensors_of(converted(folder)), whole)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ModelFileError, match="part-1"):
        converted(folder)


def test_tokens_template_and_sampling_from_files_as_windows_saves_them(folder):
    write_checkpoint(folder)
    generation = {
        "temperature": 0.5,
        "top_k": 20,
        "top_p": 0.75,
        "repetition_penalty": 1.25,
        "eos_token_id": [259, 258],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=1), "utf-8-sig", newline="\r\n")
    (folder / "chat_template.jinja").write_text("a\nb", "utf-8-sig", newline="\r\n")
    processor = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}
    write_json(folder / "tokenizer.json", tokenizer_json() | {"post_processor": processor})
    metadata = read_metadata(converted(folder))
    sampling = {key.rpartition(".")[2]: metadata[key] for key in metadata if key.startswith("general.sampling.")}
    assert sampling == {"temp": 0.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    assert metadata["tokenizer.chat_template"] == "a\nb"
    tokenizer = Tokenizer.from_metadata(metadata)
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.end_ids) == (264, 258, {258, 259})
    assert tokenizer.encode("he<think><s>", add_special=True) == [257, 256, 260, *b"<s>"]


@pytest.mark.parametrize(
    ("rule", "ignore_merges", "name"),
    [
        (LLAMA3_RULE, True, "llama-bpe"),
        (LLAMA3_RULE, False, "dbrx"),
        (LLAMA3_RULE.replace("{1,3}", ""), False, "qwen2"),
        (TEKKEN_RULE, True, "tekken"),
    ],
)
def test_the_pre_tokenizer_is_recognised(folder, rule, ignore_merges, name):
    write_checkpoint(folder)
    write_json(folder / "tokenizer.json", tokenizer_json(rule, ignore_merges=ignore_merges))
    assert read_metadata(converted(folder))["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize("change", [("{1,3}", "{1,2}"), ("|'d", ""), (r"+[\r\n]*", r"+[\r\n/]*"), ("(?i:", "(")])
def test_a_slightly_different_pre_tokenizer_is_not_guessed(folder, change):
    write_checkpoint(folder)
    write_json(folder / "tokenizer.json", tokenizer_json(LLAMA3_RULE.replace(*change)))
    with pytest.raises(UnsupportedModelError, match="pre-tokenizer"):
        converted(folder)


def test_sentencepiece_merges_become_scores(folder):
    write_checkpoint(folder)
    vocab = {token: i for i, token in enumerate(["<unk>", "<0x21>", "▁", "a", "b", "c", "ab", "bc"])}
    model = {"type": "BPE", "vocab": vocab, "merges": ["b c", "a b"], "byte_fallback": True, "unk_token": "<unk>"}
    write_json(folder / "tokenizer.json", {"model": model, "normalizer": {"type": "Prepend", "prepend": "▁"}})
    tokenizer = Tokenizer.load(converted(folder))
    assert tokenizer.encode("abc!") == [2, 3, 7, 1]
    assert tokenizer.decode([2, 3, 7, 1]) == "abc!"


def test_bert(folder):
    write_checkpoint(folder, "bert", vocab_size=5)
    shapes = {
        "embeddings.word_embeddings.weight": (5, 64),
        "embeddings.position_embeddings.weight": (256, 64),
        "embeddings.LayerNorm.gamma": (64,),
        "encoder.layer.1.attention.self.query.bias": (64,),
        "pooler.dense.weight": (64, 64),
    }
    save_file({f"bert.{name}": np.ones(shape, "f4") for name, shape in shapes.items()}, folder / "model.safetensors")
    vocab = {token: i for i, token in enumerate(["[UNK]", "[CLS]", "[SEP]", "Go", "##ing"])}
    tokenizer = {
        "model": {"vocab": vocab, "continuing_subword_prefix": "##", "unk_token": "[UNK]"},
        "added_tokens": [{"id": i, "content": text, "special": True} for text, i in vocab.items() if i < 3],
        "normalizer": {"type": "BertNormalizer", "lowercase": False},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"cls_token": "[CLS]", "sep_token": "[SEP]"})
    write_json(folder / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    out = converted(folder, "Q8_0")
    assert {name: kind for name, (kind, _) in tensors_of(out).items()} == {
        "token_embd.weight": "Q8_0",
        "position_embd.weight": "F32",
        "token_embd_norm.weight": "F32",
        "blk.1.attn_q.bias": "F32",
    }
    assert read_metadata(out)["bert.pooling_type"] == gguf.PoolingType.CLS
    assert Tokenizer.load(out).encode("Going going", add_special=True) == [1, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "mamba"}, UnsupportedModelError, "mamba"),
        ({"quantization_config": {}}, UnsupportedModelError, "quantization_config"),
        ({"model_type": "mistral", "sliding_window": 8}, UnsupportedModelError, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic"}}, UnsupportedModelError, "dynamic"),
        ({"position_embedding_type": "nope"}, UnsupportedModelError, "position_embedding_type"),
        ({"model_type": "granite", "residual_multiplier": 0}, ModelFileError, "residual_multiplier"),
        (GRANITE_4 | {"layer_types": ["attention", "mamba"]}, UnsupportedModelError, "Mamba layers"),
        (GRANITE_4 | {"layer_types": ["linear_attention", "full_attention"]}, UnsupportedModelError, "Mamba layers"),
        (GRANITE_4 | {"layer_types": None}, UnsupportedModelError, "Mamba layers"),
        (GRANITE_4 | {"layer_types": "attention"}, ModelFileError, "layer_types"),
        (GRANITE_4 | {"num_local_experts": 64}, UnsupportedModelError, "64 experts"),
        (GRANITE_4 | {"num_local_experts": None}, UnsupportedModelError, "8 experts"),
        (GRANITE_4 | {"position_embedding_type": "alibi"}, UnsupportedModelError, "position_embedding_type"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, UnsupportedModelError, "no_rope_layers"),
        ({"model_type": "smollm3", "layers": 4, "no_rope_layers": [1] * 4}, UnsupportedModelError, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, UnsupportedModelError, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, UnsupportedModelError, "no_rope_layer_interval"),
        ({"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8}, UnsupportedModelError, "sliding"),
        ({"model_type": "smollm3", "layer_types": ["sliding_attention"] * 2}, UnsupportedModelError, "layer_types"),
        ({"num_hidden_layers": 1}, UnsupportedModelError, "layers.1"),
        ({"num_hidden_layers": 10**9}, ModelFileError, "num_hidden_layers"),
        ({"num_attention_heads": 0}, ModelFileError, "num_attention_heads"),
        ({"hidden_size": "64"}, ModelFileError, "hidden_size"),
        ({"vocab_size": 10**9}, ModelFileError, "embedding matrix"),
        ({"rope_scaling": [1]}, ModelFileError, "config.json"),
        ({"rms_norm_eps": 10**400}, ModelFileError, "finite"),
        ({"rope_theta": 1e300}, ModelFileError, "cannot understand"),
    ],
)
def test_what_cannot_be_converted_is_named(folder, changes, error, message):
    write_checkpoint(folder, **changes)
    with pytest.raises(error, match=message):
        converted(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_half_downloaded_file_is_named(folder, name):
    write_checkpoint(folder)
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelFileError, match=name):
        converted(folder)


@pytest.mark.parametrize(("value", "error"), [(np.nan, ModelFileError), (1e9, UnsupportedModelError)])
def test_a_failure_midway_leaves_the_old_file_alone(folder, value, error):
    _, tensors = write_checkpoint(folder)
    out = converted(folder)
    before = out.read_bytes()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(error, match="up_proj"):
        converted(folder, "F16")
    assert out.read_bytes() == before
    assert sorted(folder.parent.iterdir()) == [out, folder]


def test_named_templates_and_a_template_that_is_not_text(folder):
    write_checkpoint(folder)
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    write_json(folder / "tokenizer_config.json", {"chat_template": named})
    metadata = read_metadata(converted(folder))
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("a", "b")
    write_json(folder / "tokenizer_config.json", {"chat_template": -1})
    with pytest.raises(ModelFileError, match="chat_template"):
        converted(folder)


def test_bad_arguments(folder):
    write_checkpoint(folder)
    with pytest.raises(InvalidRequestError, match=r"Q4_K_M.*Q8_0"):
        converted(folder, "Q4_K_M")
    with pytest.raises(ModelFileError, match="cannot write"):
        convert(folder, folder / "absent" / "out.gguf")
    with pytest.raises(ModelFileError, match="is a file"):
        convert(folder / "config.json", folder / "out.gguf")
