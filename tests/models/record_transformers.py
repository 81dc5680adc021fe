"""Records what transformers computes: `python -m tests.models.record_transformers`, with torch and transformers."""

import tempfile
from pathlib import Path

import numpy as np

from tests.gguf.files import GRANITE_4, write_checkpoint

RECORDING = Path(__file__).with_name("transformers_results.npz")

SCALES = {"attention_multiplier": 0.1, "embedding_multiplier": 6, "residual_multiplier": 0.4, "logits_scaling": 1.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SMOLLM3 = {"model_type": "smollm3", "layers": 5, "pad_token_id": 0, "tie_word_embeddings": False}
CHECKPOINTS = {
    "granite": {"model_type": "granite", **SCALES},
    "granite-biases": {"model_type": "granite", "attention_bias": True, "mlp_bias": True, **SCALES},
    "granite-unscaled": {"model_type": "granite"},
    "granite-4": GRANITE_4 | SCALES,
    "granite-4-nope": GRANITE_4 | SCALES | {"position_embedding_type": "nope"},
    "smollm3": SMOLLM3 | {"no_rope_layers": [1, 1, 1, 0, 1]},
    "smollm3-yarn": SMOLLM3 | {"rope_scaling": YARN},
}
PROMPT = np.random.RandomState(0).randint(0, 256, 100).tolist()
POSITIONS, COLUMNS = [0, 1, 7, 63, 64, 99], slice(None, None, 7)

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Zürich?"
TEXT = (
    f"<|start_of_role|>user<|end_of_role|>{QUESTION}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call><|end_of_text|>\n'
    "It's 21.5 degrees at 1234567 metres. Сегодня тепло. 今天天气很好。 नमस्ते 🌤️\n\n"
    "def fahrenheit(celsius):\n    return celsius * 9 / 5 + 32\n"
)
BEST = 8  # of Granite's logits are kept at each position


def _logits(source, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def _granite():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    logits = _logits(GRANITE, ids := tokenizer.encode(TEXT))
    best = np.argsort(-logits)[:, :BEST]
    return {
        "chat_ids": np.int32(chat["input_ids"]),
        "text_ids": np.int32(ids),
        "best_ids": np.int32(best),
        "best_logits": np.take_along_axis(logits, best, 1),
    }


def main():
    results = _granite()
    for name, changes in CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), **changes)
            results[name] = np.float16(_logits(folder, PROMPT)[POSITIONS, COLUMNS])
    np.savez_compressed(RECORDING, **results)


if __name__ == "__main__":
    main()
