"""The server in front of real models on the native backend."""

import numpy as np
import openai
import pytest

import ingle
from tests.models.record_minilm import RECORDING, SENTENCES


def test_an_encoder_and_a_chat_model_side_by_side(serve, smollm_path):
    sources = {"smol": smollm_path, "mini": "sentence-transformers/all-MiniLM-L6-v2"}
    http = serve({name: ingle.Model(source, threads=1) for name, source in sources.items()})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        rows = [row.embedding for row in client.embeddings.create(model="mini", input=SENTENCES).data]
        assert (rows * np.load(RECORDING)).sum(1).min() >= 0.998
        reply = client.chat.completions.create(model="smol", messages=question, temperature=0, max_tokens=16)
        assert "Paris" in reply.choices[0].message.content

        with pytest.raises(openai.BadRequestError, match="encoder"):
            client.chat.completions.create(model="mini", messages=question, stream=True)
        with pytest.raises(openai.BadRequestError, match="602 tokens"):
            client.embeddings.create(model="mini", input="a " * 600)
        cut = client.embeddings.create(model="mini", input="a " * 600, extra_body={"truncate": True})
        assert cut.usage.prompt_tokens == 512
