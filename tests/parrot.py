"""A backend whose model repeats the last message, so that a test can make it say anything through any front end.

Everything above the backend is real. It is installed as a plug-in, so that other processes can load it too.
"""

import itertools
import os
import re
import sysconfig
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

from ingle.backends.protocol import Description

API_VERSION = 1
START, END, VOCAB_SIZE = 256, 257, 259  # the ids below are bytes
WEIGHT_BYTES, CONTEXT = 1000, 100_000
INGLE = Path(sysconfig.get_path("scripts")) / "ingle"

TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def call_text(name, arguments_json):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments_json}}}\n</tool_call>'


def next_token(tokens):
    """In a chat, the last message again. In a completion, `x` without end."""
    text = "".join(map(chr, tokens))
    turns = re.fullmatch(f"{chr(START)}\\w+\n(.*){chr(END)}\n{chr(START)}assistant\n(.*)", _last_turns(text), re.DOTALL)
    if not turns:
        return ord("x")
    message, said = turns.groups()
    return ord(message[len(said)]) if len(said) < len(message) else END


def _last_turns(text):
    return text[max(text.rfind(chr(START), 0, max(text.rfind(chr(START)), 0)), 0) :]


class Runner:
    chunk_unit = 16
    batch_size, max_outputs, fingerprint, rewinds_anywhere = 512, 512, "parrot", True

    def __init__(self, context_length):
        self.context_length = context_length
        self.sequences, self.ids = {}, itertools.count()

    def create(self, adapters, tokens=()):
        sequence = next(self.ids)
        self.sequences[sequence] = list(tokens)
        return sequence

    def step(self, feeds):
        time.sleep(0.001)  # so that an endless reply outlasts any test
        choices = []
        for feed in feeds:
            tokens = self.sequences[feed.sequence]
            tokens += feed.tokens
            choices += [next_token(tokens[: len(tokens) - back]) for back in reversed(range(feed.outputs))]
        return 30 * np.eye(VOCAB_SIZE, dtype=np.float32)[choices]

    def checkpoint(self, sequence):
        pass

    def reachable(self, sequence, length):
        return length

    def fork(self, sequence, length):
        return self.create({}, self.sequences[sequence][:length])

    def trim(self, sequence, length):
        del self.sequences[sequence][length:]

    def free(self, sequence):
        del self.sequences[sequence]

    def snapshot(self, sequence):
        return np.array(self.sequences[sequence], np.int32).tobytes()

    def restore(self, snapshot, length, adapters):
        return self.create(adapters, np.frombuffer(snapshot, np.int32).tolist())

    def embed(self, texts):
        return np.array([[len(text), text[0]] for text in texts], np.float32)

    def close(self):
        self.sequences.clear()


class Backend:
    def __init__(self, settings):
        self.settings = settings

    def activate(self):
        return Runner(self.settings.context_length or CONTEXT)

    def close(self):
        pass


def describe(file, settings):
    return Description(VOCAB_SIZE, CONTEXT, WEIGHT_BYTES, cache_bytes_per_token=1, instruction_set=None)


def load(file, settings):
    return Backend(settings)


@pytest.fixture(scope="module")
def parrot_path(tmp_path_factory):
    """The model's file. Load it with backend="parrot"."""
    folder = tmp_path_factory.mktemp("parrot")
    package = folder / "parrot-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: parrot\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[ingle.backends]\nparrot = tests.parrot\n")

    writer = gguf.GGUFWriter(folder / "parrot.gguf", "parrot")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    characters = gguf.vocab.bytes_to_unicode()
    writer.add_token_list([*(characters[byte] for byte in range(256)), "<|im_start|>", "<|im_end|>", "þÿ"])
    writer.add_token_merges(["þ ÿ"])  # a file must have one; these bytes are in no UTF-8 text
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL])
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
    writer.add_tensor("nothing", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(Path(__file__).parents[1])]), prepend=os.pathsep)
        patch.delenv("INGLE_API_KEY", raising=False)
        yield folder / "parrot.gguf"
