"""Records digests of what transformers renders. Needs transformers (not PyTorch), and not ingle.

    python -m tests.chat.record_transformers FOLDER_OF_TEMPLATES > tests/chat/transformers_digests.json

A case is left out where transformers fails or loses part of the conversation, since ingle then adapts it.
"""

import json
import sys
from pathlib import Path

import jinja2.sandbox
from transformers.utils import chat_template_utils

from tests.chat.conversations import CASES, FIXED, digest, texts_of


def record(source):
    chat_template_utils._compile_jinja_template(source).environment.globals.update(FIXED)
    for name, (messages, arguments) in CASES.items():
        settings = {"add_generation_prompt": True, "bos_token": "<BOS>", "eos_token": "<EOS>"} | arguments
        try:
            (prompt,), _ = chat_template_utils.render_jinja_template([messages], chat_template=source, **settings)
        except Exception:
            continue
        if all(text in prompt for text in texts_of(messages, arguments.get("tools", ()))):
            yield name, digest(prompt)


if __name__ == "__main__":
    jinja2.sandbox.modifies_known_mutable = lambda *_: False  # some published templates append to lists
    files = sorted(Path(sys.argv[1]).glob("*.jinja"))
    lines = [f"{json.dumps(file.stem)}: {json.dumps(dict(record(file.read_text('utf-8'))))}" for file in files]
    print("{\n" + ",\n".join(lines) + "\n}")
