import json

import pytest

from tests.parrot import parrot_path  # noqa: F401


@pytest.fixture
def write_requests(tmp_path):
    """Writes chats with the ids 0, 1, ... and gives the paths of the input and the output."""

    def write(texts, **options):
        bodies = ({"model": "any", "messages": [{"role": "user", "content": text}]} | options for text in texts)
        lines = (
            json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body})
            for number, body in enumerate(bodies)
        )
        (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
        return tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    return write
