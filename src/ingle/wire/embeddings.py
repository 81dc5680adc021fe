"""OpenAI's /v1/embeddings."""

import base64
from typing import Literal

from ingle import Model
from ingle.wire.base import FieldError, Inputs, Json, Request


class Embeddings(Request):
    HARMLESS = ("user",)

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    def answer(self, model: Model, name: str) -> Json:
        rows = model.embed(self.input, truncate=self.truncate).astype("<f4")
        if self.dimensions not in (None, rows.shape[1]):
            raise FieldError("dimensions", f"this model's embeddings have {rows.shape[1]}")
        vectors = rows.tolist() if self.encoding_format == "float" else [base64.b64encode(row).decode() for row in rows]
        tokens = sum(min(model.count_embedding_tokens([text]), model.context_length) for text in self.input)
        return {
            "object": "list",
            "model": name,
            "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(vectors)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
