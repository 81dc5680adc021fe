"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationInfo, field_validator

from ingle import Model
from ingle.api import prompts
from ingle.wire.base import FieldError, Inputs, Json, Request


class Embeddings(Request):
    own_token_ids: bool = False  # before `input`, whose validator reads it
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    @field_validator("input")
    @classmethod
    def _refuse_foreign_ids(cls, inputs: list[Any], info: ValidationInfo) -> list[Any]:
        """Nothing in ids, or in the vector that they give, shows which tokenizer made them."""
        if not (info.data.get("own_token_ids") or all(isinstance(one, str) for one in inputs)):
            raise ValueError(
                "token ids from another tokenizer would give meaningless vectors, so send text; in LangChain, use "
                "OpenAIEmbeddings(check_embedding_ctx_length=False). If the ids are from this model's own tokenizer, "
                'add "own_token_ids": true'
            )
        return inputs

    def encode(self, model: Model) -> Iterator[list[int]]:
        """Each input's ids, one at a time so that a server can pause or stop between them."""
        for index, text in enumerate(self.input):
            name = f"input[{index}]"
            if not self.truncate:
                prompts.check_text(name, text, model.context_length)
            ids = prompts.token_ids(name, text, model.tokenizer, special="none")
            if not (self.truncate and ids):
                prompts.check_length(name, len(ids), model.context_length)
            yield ids

    def respond(self, model: Model, inputs: Sequence[list[int]], rows: NDArray[np.float32], name: str) -> Json:
        if self.dimensions not in (None, rows.shape[1]):
            raise FieldError("dimensions", f"this model's embeddings have {rows.shape[1]}")
        tokens = sum(min(len(ids), model.context_length) for ids in inputs)
        return {
            "object": "list",
            "model": name,
            "data": [{"object": "embedding", "index": i, "embedding": self._vector(row)} for i, row in enumerate(rows)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def answer(self, model: Model, name: str) -> Json:
        inputs = list(self.encode(model))
        return self.respond(model, inputs, model.embed(inputs, self.truncate, **self.engine_options), name)

    def _vector(self, row: NDArray[np.float32]) -> object:
        return row.tolist() if self.encoding_format == "float" else base64.b64encode(row.astype("<f4").data).decode()
