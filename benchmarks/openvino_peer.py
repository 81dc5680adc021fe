"""Prefill beside OpenVINO GenAI, which reads the same GGUF file. The target is 1.5 times its rate.

It runs in an environment of its own: pip install openvino-genai, and pass that environment's Python.
"""

import argparse
import subprocess
from pathlib import Path

import ingle
from ingle.api import speed

# Timed by its own metrics. Each prompt is new, so its prefix cache has nothing to offer.
PEER = """
import sys, numpy, openvino, openvino_genai
pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
prompts = [openvino.Tensor(numpy.random.randint(1000, 30000, (1, 512))) for _ in range(4)]
print(max(512e3 / pipeline.generate(p, max_new_tokens=1).perf_metrics.get_ttft().mean for p in prompts))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--python", required=True, help="a Python that has openvino-genai")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(f"{'prefill 512':8}    ingle OpenVINO  ratio")
    for kind in ("Q4_K_M", "Q4_0", "Q8_0"):
        path = args.models / f"qwen3-1.7b-shape-{kind}.gguf"
        with ingle.load(path, threads=args.threads) as model:
            ours = max(speed.prefill_rate(model, 512) for _ in range(4))
        peer = float(subprocess.check_output([args.python, "-c", PEER, path, str(args.threads)]).split()[-1])
        print(f"{kind:11} {ours:8.1f} {peer:8.1f} {ours / peer:6.2f}", flush=True)


if __name__ == "__main__":
    main()
