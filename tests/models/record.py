"""Records llama.cpp's results for the random files: `python -m tests.models.record`, with the llama-cpp extra."""

import tempfile
from pathlib import Path

import numpy as np

from tests.models.random_files import VARIANTS, Sizes, write_adapter, write_model

RECORDING = Path(__file__).with_name("llama_cpp_results.npz")
PROMPT = np.random.RandomState(0).randint(3, Sizes.vocabulary, 330).tolist()
POSITIONS = [0, 1, 3, 63, 64, 69, 70, 127, 128, 200, 255, 256, 257, 329]  # around the ends of pages, windows and spans
COLUMNS = slice(None, None, 7)
ADAPTED, ADAPTER_SCALE = ["llama", "gemma4-small", "qwen35moe", "qwen3-hadamard"], 0.7
TEXTS = [PROMPT[:1], PROMPT[:9], PROMPT, PROMPT + PROMPT[:182]]  # for the encoder; the last fills its context


def _load(path, **options):
    import llama_cpp

    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    options |= {"yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}  # from the file, where the binding has defaults
    return llama_cpp.Llama(
        str(path), n_ctx=Sizes.context, n_threads=1, n_threads_batch=1, verbose=False, **exact, **options
    )


def _logits(path, **options):
    model = _load(path, logits_all=True, **options)
    model.eval(PROMPT)
    return model.scores[POSITIONS, COLUMNS]


def _embeddings(path):
    model = _load(path, embedding=True)
    model.tokenize = lambda text, *_, **__: TEXTS[int(text)]
    return np.array([model.embed(str(index)) for index in range(len(TEXTS))])


def main():
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for variant in VARIANTS:
            print(variant, flush=True)
            path = write_model(Path(folder, f"{variant}.gguf"), variant)
            results[variant] = _embeddings(path) if variant == "bert" else _logits(path)
            if variant in ADAPTED:
                adapter = write_adapter(Path(folder, f"{variant}-lora.gguf"), variant)
                results[f"{variant}-lora"] = _logits(path, lora_path=str(adapter), lora_scale=ADAPTER_SCALE)
    np.savez_compressed(RECORDING, **{name: values.astype(np.float16) for name, values in results.items()})


if __name__ == "__main__":
    main()
