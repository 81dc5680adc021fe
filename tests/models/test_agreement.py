"""Every family against llama.cpp's recorded results."""

import numpy as np
import pytest

from ingle.models.families import FAMILIES
from tests.models.feeding import logits_of
from tests.models.random_files import VARIANTS, sketch_of, write_adapter
from tests.models.record import ADAPTED, ADAPTER_SCALE, COLUMNS, POSITIONS, PROMPT, RECORDING, TEXTS

TOLERANCE = 0.01  # results have a spread of about 1; llama.cpp's GELU and the recording have float16's precision


@pytest.fixture(scope="module")
def recorded():
    with np.load(RECORDING) as results:
        return dict(results)


def test_every_family_has_a_file():
    assert {sketch_of(variant).architecture for variant in VARIANTS} == set(FAMILIES)


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "bert"])
def test_logits(variant, run, path_of, recorded):
    assert recorded[variant].std() > 0.5
    logits = logits_of(run(path_of(variant)), PROMPT)
    np.testing.assert_allclose(logits[POSITIONS, COLUMNS], recorded[variant], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("variant", "name", "factor"),
    [
        ("llama", "llama.rope.freq_base", 1.02),
        ("llama", "blk.3.ffn_norm.weight", 1.05),
        ("mistral3", "mistral3.attention.temperature_scale", 0.9),
        ("gemma3", "gemma3.attention.sliding_window", 71 / 70),
        ("gemma4-small", "per_layer_proj_norm.weight", 1.1),
        ("gpt-oss", "blk.1.attn_sinks.weight", 1.05),
        ("qwen35", "blk.2.ssm_a", 1.1),
    ],
)
def test_a_small_mistake_would_show(variant, name, factor, run, recorded, tmp_path):
    sketch = sketch_of(variant)
    if name in sketch.keys:
        sketch.keys[name] = type(sketch.keys[name])(round(sketch.keys[name] * factor, 6))
    else:
        sketch.tensors[name] *= factor
    logits = logits_of(run(sketch.write(tmp_path / "changed.gguf")), PROMPT)
    assert np.abs(logits[POSITIONS, COLUMNS] - recorded[variant]).max() > 3 * TOLERANCE


def test_smollm3_follows_a_files_rope_pattern(run, recorded, tmp_path):
    def logits(sketch):
        return logits_of(run(sketch.write(tmp_path / "changed.gguf")), PROMPT)[POSITIONS, COLUMNS]

    sketch, key = sketch_of("smollm3"), "smollm3.attention.rope_pattern"
    layers = sketch.keys["smollm3.block_count"]
    sketch.keys[key] = [index % 4 != 3 for index in range(layers)]
    np.testing.assert_allclose(logits(sketch), recorded["smollm3"], atol=TOLERANCE)
    sketch.keys[key] = [True] * layers
    assert np.abs(logits(sketch) - recorded["smollm3"]).max() > 10 * TOLERANCE


@pytest.mark.parametrize("variant", ADAPTED)
def test_adapter(variant, run, path_of, recorded, tmp_path):
    runner = run(path_of(variant), adapters={"style": write_adapter(tmp_path / "lora.gguf", variant)})
    assert np.abs(recorded[f"{variant}-lora"] - recorded[variant]).mean() > 10 * TOLERANCE
    for scales, expected in (({"style": ADAPTER_SCALE}, f"{variant}-lora"), ({}, variant)):
        logits = logits_of(runner, PROMPT, runner.create(scales))
        np.testing.assert_allclose(logits[POSITIONS, COLUMNS], recorded[expected], atol=TOLERANCE)


def test_encoder_takes_its_whole_context_whatever_the_batch_size(run, path_of, recorded):
    runner = run(path_of("bert"), batch_size=16)
    together = runner.embed(TEXTS)
    np.testing.assert_allclose(together, recorded["bert"], atol=TOLERANCE)
    assert np.array_equal(together, np.concatenate([runner.embed([text]) for text in TEXTS]))
