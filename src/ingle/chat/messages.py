"""The many ways of writing a conversation, read into one.

A message has `role` and `content` (a string), and may have `reasoning_content`, `tool_calls` (each with an `id`, and
its `function`'s `name` and `arguments` as a dict), `tool_call_id` and `name`. `part_fields` has whatever else its text
parts had. Other keys reach the template unchanged.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ingle.base.errors import InvalidRequestError
from ingle.chat.data import Json, dumps, plain_copy

MAX_MESSAGES = 20_000

REASONING_FIELDS = ("reasoning", "thinking", "reasoning_content")

type Messages = str | Sequence[Mapping[str, Any]]

_PART_KEYS = {
    "type",
    "text",
    "refusal",
    "thinking",
    "signature",
    "cache_control",
    "annotations",
    "citations",
    "logprobs",
}
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}


def read_messages(messages: Messages) -> list[Json]:
    """A checked copy, in which every call has an id and results follow the order of their calls."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InvalidRequestError(f"messages must be a string or a list of dicts, not a {type(messages).__name__}")
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequestError(f"messages must have 1 to {MAX_MESSAGES} entries, not {len(messages)}")
    history = [_read_message(index, message) for index, message in enumerate(plain_copy("messages", list(messages)))]
    for index, message in enumerate(history):
        if "tool_calls" in message:
            end = end_of_results(history, index)
            history[index + 1 : end] = _paired(message["tool_calls"], history[index + 1 : end])
    return history


def end_of_results(history: Sequence[Json], index: int) -> int:
    """Where the run of tool results after message `index` ends."""
    return next((end for end in range(index + 1, len(history)) if history[end]["role"] != "tool"), len(history))


def _read_message(index: int, given: object) -> Json:
    where = f"messages[{index}]"
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{where} must be a dict, not a {type(given).__name__}")
    fields = {key: value for key, value in given.items() if value is not None}
    role = _string(fields.pop("role", "user"), f"{where}.role")
    if role not in _ROLES:
        raise InvalidRequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {role[:40]!r}")
    role = _ROLES[role]
    if "content" not in given and role != "assistant":
        raise InvalidRequestError(f"{where} has no content")
    content, reasoning = _read_content(fields.pop("content", ""), role, f"{where}.content")
    message: Json = {"role": role, "content": content}
    parts = given["content"] if role != "tool" and isinstance(given.get("content"), list) else []
    part_fields = [
        {key: part[key] for key in part if key not in _PART_KEYS} for part in parts if isinstance(part, dict)
    ]
    if any(part_fields):
        message["part_fields"] = part_fields
    for key in REASONING_FIELDS:
        reasoning = _string(fields.pop(key, ""), f"{where}.{key}") or reasoning
    calls = fields.pop("tool_calls", None) or ([fields.pop("function_call")] if "function_call" in fields else [])
    if (calls or reasoning) and role != "assistant":
        raise InvalidRequestError(f"{where}: only an assistant message can have tool calls or reasoning")
    if not isinstance(calls, list):
        raise InvalidRequestError(f"{where}.tool_calls must be a list")
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_read_call(call, index, number) for number, call in enumerate(calls)]
    for key, ours in (("tool_name", "name"), ("name", "name"), ("tool_call_id", "tool_call_id")):
        if key in fields:
            message[ours] = str(fields.pop(key))
    return message | fields


def _read_content(content: object, role: str, where: str) -> tuple[str, str]:
    """The text, and any reasoning given as parts."""
    if isinstance(content, str):
        return content, ""
    if role == "tool" and not (content and isinstance(content, list) and all(map(_is_part, content))):
        return dumps(content), ""  # a function's return value
    if not isinstance(content, list):
        raise InvalidRequestError(f"{where} must be a string or a list of text parts, not a {type(content).__name__}")
    texts, thoughts = [], []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind is None:
            texts.append(_string(part, f"each part of {where}"))
        elif kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(_string(part.get("text", part.get("refusal")), f"the text of each part of {where}"))
        elif kind == "thinking":
            thoughts.append(_string(part.get("thinking"), f"the thinking in {where}"))
        else:
            raise InvalidRequestError(f"{where} has a part of type {str(kind)[:40]!r}, and only text is supported")
    return "".join(texts), "".join(thoughts)


def _is_part(value: object) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image", "audio", "input_audio")
    return isinstance(value, dict) and value.get("type") in kinds


def _read_call(call: object, index: int, number: int) -> Json:
    where = f"messages[{index}].tool_calls[{number}]"
    if not isinstance(call, dict) or not isinstance(function := call.get("function") or call, dict):
        raise InvalidRequestError(f"{where} must be a dict")
    given = function.get("arguments") or {}
    arguments = given
    if isinstance(given, str):
        try:
            arguments = plain_copy(where, json.loads(given.strip() or "{}", strict=False))
        except ValueError, RecursionError:
            arguments = None
    if not isinstance(arguments, dict):  # a model's mistake in an earlier turn must not end the conversation
        arguments = {"raw_arguments": given}
    return {
        "id": str(call.get("id") or f"call_{index}_{number}"),
        "type": "function",
        "function": {"name": _string(function.get("name"), f"the name in {where}"), "arguments": arguments},
    }


def _paired(calls: list[Json], results: list[Json]) -> list[Json]:
    """The results in the order of their calls, since many templates pair the two by position alone."""
    position = {call["id"]: number for number, call in enumerate(calls)}
    answered = {result.get("tool_call_id") for result in results}
    waiting = {call["id"]: call["function"]["name"] for call in calls if call["id"] not in answered}
    for result in results:
        if "tool_call_id" not in result and waiting:
            named = (key for key, name in waiting.items() if result.get("name", name) == name)
            result["tool_call_id"] = next(named, next(iter(waiting)))
            del waiting[result["tool_call_id"]]
    return sorted(results, key=lambda result: position.get(result.get("tool_call_id"), len(calls)))


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{where} must be a string, not {type(value).__name__}")
    return value
