"""Records all-MiniLM-L6-v2's output from its ONNX export: `python -m tests.models.record_minilm`, with onnxruntime."""

from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_name("minilm_results.npy")
SENTENCES = [
    "This is an example sentence",
    "Where is the nearest café? I'd like a crème brûlée, s'il vous plaît.",
    "def add(a, b):\n    return a + b  # 東京 2024",
    "a",
    " ".join(f"Lighthouse number {index} was painted again last spring." for index in range(32)),
]


def main():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    rows = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.compile().encode(sentence).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, inputs)[0][0].mean(0)
        rows.append(mean / np.linalg.norm(mean))
    np.save(RECORDING, np.array(rows, np.float16))


if __name__ == "__main__":
    main()
