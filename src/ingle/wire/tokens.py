"""/tokenize and /detokenize, with the field names of both llama-server and vLLM."""

from pydantic import AliasChoices, Field

from ingle import Model
from ingle.wire.base import Json, Request


class Tokenize(Request):
    content: str = Field(validation_alias=AliasChoices("content", "prompt", "text"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, model: Model, name: str) -> Json:
        tokenizer = model.tokenizer
        ids = tokenizer.encode(self.content, self.add_special, "all" if self.parse_special else "user_defined")
        tokens = [{"id": token, "piece": tokenizer.decode([token])} for token in ids] if self.with_pieces else ids
        return {"tokens": tokens, "count": len(ids)}


class Detokenize(Request):
    tokens: list[int] = Field(fail_fast=True)

    def answer(self, model: Model, name: str) -> Json:
        text = model.tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}
