"""A line of the input, and the line of the output that answers it."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import ingle
from ingle.batch.origin import Origin
from ingle.wire.base import FieldError, Fields, Generation, Json
from ingle.wire.decoding import encoding_of, parse_json
from ingle.wire.endpoints import ENDPOINTS

ID_PREFIX = "batch_req_"

_PROMPT_FIELDS = ("lora", "tools", "instructions", "system", "messages", "prompt", "input")  # in a prompt's order


class Row(NamedTuple):
    id: str  # names this request to this origin, wherever in the file it stands
    line: int
    custom_id: str | None
    url: str = ""
    body: str = ""  # JSON
    problem: str | None = None  # why the line is not a request
    former_id: str | None = None  # the id that release 0.1.0 gave it


class _Envelope(Fields):
    custom_id: str
    method: str = "POST"
    url: str = "/v1/chat/completions"
    body: Json


def read_rows(path: Path, origin: Origin) -> list[Row]:
    """In the order that puts requests with a common prefix next to each other."""
    keyed = sorted(_keyed_rows(path.read_bytes(), origin), key=lambda pair: pair[0])
    if not keyed:
        raise ingle.InvalidRequestError(f"{path} holds no requests")
    return [row for _, row in keyed]


def _keyed_rows(data: bytes, origin: Origin) -> Iterator[tuple[str, Row]]:
    encoding = encoding_of(data)
    # Undecodable bytes become lone surrogates, which fail their own line only.
    text = data.decode(encoding, "surrogatepass" if encoding == "utf-16" else "surrogateescape")
    if re.match(r"\s*\[\s*\{", text) and text.rstrip().endswith("]"):
        raise ingle.InvalidRequestError("the input is one JSON array, but a batch file has one request on each line")
    first_lines: dict[str, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not line.strip():
            continue
        custom_id = None
        try:
            given = parse_json(line, "the line")
            if isinstance(given, dict) and isinstance(given.get("custom_id"), str):
                custom_id = given["custom_id"]
            envelope = _check(given)
            if (first := first_lines.setdefault(envelope.custom_id, number)) != number:
                raise FieldError("custom_id", f"already used on line {first}")
        except ingle.InvalidRequestError as error:
            yield "", Row(_row_id(number), number, custom_id, problem=str(error))
        else:
            url, body = envelope.url, json.dumps(envelope.body)
            key = json.dumps([url, *map(envelope.body.get, _PROMPT_FIELDS)])
            row_id, former_id = (_row_id(maker, custom_id, url, body) for maker in (origin.digest, origin.file_name))
            yield key, Row(row_id, number, custom_id, url, body, former_id=former_id)


def _check(given: object) -> _Envelope:
    envelope = _Envelope.parse(given)
    if envelope.method.upper() != "POST":
        raise FieldError("method", "must be POST")
    if envelope.url not in ENDPOINTS:
        raise FieldError("url", f"must be one of {', '.join(ENDPOINTS)}")
    return envelope


def _row_id(*identity: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]


def answer(model: ingle.Model, row: Row) -> Json:
    try:
        request = ENDPOINTS[row.url].parse(json.loads(row.body))
        if isinstance(request, Generation) and request.stream:
            raise FieldError("stream", "a batch cannot stream")
        response = {"status_code": 200, "request_id": row.id, "body": request.answer(model, model.name)}
    except ingle.StateError:  # about the model, not the row
        raise
    except ingle.Error as error:
        return refusal(row, error.code, str(error))
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": None}


def refusal(row: Row, code: str, message: str) -> Json:
    error = {"code": code, "message": f"line {row.line}: {message}", "line": row.line}
    return {"id": row.id, "custom_id": row.custom_id, "response": None, "error": error}
