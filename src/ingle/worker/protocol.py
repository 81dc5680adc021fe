"""`bonsai-token-worker-v1`: JSON Lines requests, each answered with one line. Clients depend on every byte."""

import json
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from ingle.base.errors import InvalidRequestError
from ingle.text.tokenizer import Tokenizer

PROTOCOL = "bonsai-token-worker-v1"
MAX_CONTEXT = 262_144
MAX_FRAME_BYTES = 1 << 20

SpecialInput = Literal["literal", "parse"]
InsertSpecial = Literal["none", "model"]

_INVALID = b'{"type":"error","id":null,"code":"invalid_request"}\n'
_PAYLOADS = {"count": "text", "encode": "text", "count_tokens": "token_ids", "encode_tokens": "token_ids"}


class FrameTooLong(Exception):
    pass


@dataclass(frozen=True)
class Worker:
    tokenizer: Tokenizer
    model_sha256: str
    context: int
    reserved_output_tokens: int
    max_frame_bytes: int
    special_input: SpecialInput
    insert_special: InsertSpecial

    def serve(self, requests: BinaryIO, responses: BinaryIO) -> None:
        """Returns when the input ends. Raises `FrameTooLong` as soon as a frame passes the bound."""
        responses.write(self._ready())
        responses.flush()
        while line := requests.readline(self.max_frame_bytes + 1):
            terminated = line.endswith(b"\n")
            if not terminated and len(line) > self.max_frame_bytes:
                raise FrameTooLong
            responses.write(self._answer(line) if terminated else _INVALID)
            responses.flush()
            if not terminated:
                return

    def _ready(self) -> bytes:
        record = {
            "type": "ready",
            "protocol": PROTOCOL,
            "model_sha256": self.model_sha256,
            "vocab_size": self.tokenizer.vocab_size,
            "context": self.context,
            "reserved_output_tokens": self.reserved_output_tokens,
            "max_frame_bytes": self.max_frame_bytes,
            "special_input": self.special_input,
            "insert_special": self.insert_special,
        }
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    def _answer(self, frame: bytes) -> bytes:
        try:
            number, operation, payload = _parse(frame)
        except ValueError, RecursionError:
            return _INVALID
        ids = self._ids(payload)
        if ids is None or len(ids) > self.context - self.reserved_output_tokens:
            return b'{"type":"error","id":%d,"code":"rejected_input"}\n' % number
        if operation.startswith("count"):
            return b'{"type":"count","id":%d,"prompt_token_count":%d}\n' % (number, len(ids))
        listed = ",".join(map(str, ids)).encode()
        return b'{"type":"encoded","id":%d,"prompt_token_count":%d,"token_ids":[%b]}\n' % (number, len(ids), listed)

    def _ids(self, payload: str | list[int]) -> list[int] | None:
        """None if the vocabulary lacks one of the ids, or cannot spell the text."""
        if not isinstance(payload, str):
            return payload if max(payload, default=0) < self.tokenizer.vocab_size else None
        special: Literal["all", "none"] = "all" if self.special_input == "parse" else "none"
        try:
            return self.tokenizer.encode(payload, self.insert_special == "model", special)
        except InvalidRequestError:
            return None


def _unsigned(digits: str) -> int:
    if digits[0] == "-" or len(digits) > 20:
        raise ValueError
    return int(digits)


_decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_unsigned).decode  # pairs keep duplicate keys


def _parse(frame: bytes) -> tuple[int, str, str | list[int]]:
    """The id, the operation, and its text or token ids. Raises `ValueError` for anything but an exact request."""
    pairs = _decode(frame.decode())
    if type(pairs) is not tuple or len(pairs) != 3:
        raise ValueError
    fields: dict[str, Any] = dict(pairs)
    number, operation = fields.get("id"), fields.get("op")
    if type(number) is not int or number >= 2**64 or type(operation) is not str or operation not in _PAYLOADS:
        raise ValueError
    key = _PAYLOADS[operation]
    payload = fields.get(key)
    if key == "text" and type(payload) is str:
        payload.encode()  # fails on a lone surrogate
    elif key == "text" or type(payload) is not list or not all(type(i) is int and i < 2**32 for i in payload):
        raise ValueError
    return number, operation, payload
