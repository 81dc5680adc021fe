"""A header that is wrong, or asks for what is not implemented, is refused before any weight is read."""

import numpy as np
import pytest

from ingle.backends import native
from ingle.backends.protocol import Settings
from ingle.base.errors import ContextLengthError, ModelFileError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from tests.models.random_files import sketch_of, write_adapter

WRONG, LACKING = ModelFileError, UnsupportedModelError


def describe(path, **settings):
    with ModelFile(path) as file:
        return native.describe(file, Settings(threads=1, **settings))


@pytest.mark.parametrize(
    ("variant", "key", "value", "error", "words"),
    [
        ("llama", "attention.causal", False, LACKING, "attention.causal"),
        ("llama", "attention.head_count", [6, 6], WRONG, "at least 3"),
        ("llama", "attention.head_count_kv", 4, WRONG, "cannot share"),
        ("llama", "attention.layer_norm_rms_epsilon", -1.0, WRONG, "epsilon"),
        ("llama", "block_count", 3, LACKING, "blk.3"),
        ("llama", "nextn_predict_layers", 4, WRONG, "nextn"),
        ("llama", "rope.dimension_count", 64, WRONG, "rope"),
        ("llama", "rope.scaling.type", "dynamic", LACKING, "rope.scaling.type"),
        ("qwen3", "rope.scaling.factor", 0.5, WRONG, "YaRN"),
        ("mistral3", "rope.scaling.yarn_beta_slow", 0.0, WRONG, "YaRN"),
        ("mistral3", "rope.dimension_count", 16, LACKING, "whole heads"),
        ("qwen3moe", "expert_count", 8, WRONG, "ffn_gate_inp"),
        ("qwen3moe", "expert_used_count", 8, WRONG, "expert_used_count"),
        ("qwen3moe", "expert_group_count", 2, LACKING, "expert_group_count"),
        ("qwen35", "full_attention_interval", 0, WRONG, "full_attention_interval"),
        ("qwen35", "rope.dimension_sections", [0, 0, 0, 0], WRONG, "sections"),
        ("qwen35", "ssm.group_count", 3, WRONG, "heads of keys"),
        ("qwen35", "ssm.conv_kernel", 5, WRONG, "ssm_conv1d"),
        ("gemma4-small", "attention.shared_kv_layers", 3, WRONG, "shared_kv_layers"),
        ("gemma4-small", "attention.shared_kv_layers", 1, WRONG, "does not match"),
        ("granite", "logit_scale", 0.0, WRONG, "logit_scale"),
        ("bert", "context_length", 513, WRONG, "position_embd"),
        ("qwen3-hadamard", "prism.hadamard.version", 3, LACKING, "version 3"),
        ("qwen3-hadamard", "prism.hadamard.axis", "output", LACKING, "axis"),
        ("qwen3-hadamard", "prism.hadamard.tied_output", False, WRONG, "tied_output"),
        ("qwen3-hadamard", "prism.hadamard.block_size", 48, WRONG, "power of two"),
        ("qwen3-hadamard", "prism.hadamard.block_size", 64, WRONG, "width of 96"),
        ("qwen3-hadamard", "prism.hadamard.weight_names", ["output_norm.weight"], WRONG, "output_norm"),
        ("qwen35moe-hadamard", "prism.hadamard.sign_values", [2] * 384, WRONG, "each 1 or -1"),
        ("qwen35moe-hadamard", "prism.hadamard.sign_widths", [384], WRONG, "width of 96"),
        ("llama", "prism.hadamard.block_size", 32, WRONG, "prism.hadamard.version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_key(variant, key, value, error, words, tmp_path):
    sketch = sketch_of(variant)
    sketch.keys[key if key.startswith("prism.") else f"{sketch.architecture}.{key}"] = value
    with pytest.raises(error, match=words):
        describe(sketch.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("variant", "name"), [("llama", "blk.0.attn_q.scale"), ("gemma3", "dense_2.weight")])
def test_a_tensor_that_would_go_unused(variant, name, tmp_path):
    sketch = sketch_of(variant)
    sketch.tensors[name] = np.ones(1, np.float32)
    with pytest.raises(LACKING, match=name):
        describe(sketch.write(tmp_path / "model.gguf"))


def test_an_encoder_has_no_positions_past_its_table(path_of):
    with pytest.raises(ContextLengthError, match="512"):
        describe(path_of("bert"), context_length=513)


def test_an_adapter_for_another_model(path_of, tmp_path):
    with pytest.raises(WRONG, match="not a LoRA for this model"):
        describe(path_of("llama"), adapters={"other": write_adapter(tmp_path / "lora.gguf", "qwen3")})
