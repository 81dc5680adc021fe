"""Reshaping a conversation into one that a template renders without refusing or losing any of it.

Every function takes messages as `read_messages` gives them, and may change them.
"""

import hashlib
import re
from collections.abc import Iterator
from itertools import groupby

from ingle.base.errors import InvalidRequestError
from ingle.chat.data import Json, dumps
from ingle.chat.dialects import Dialect
from ingle.chat.messages import end_of_results
from ingle.chat.parser import ReplySyntax, parse_whole
from ingle.chat.tools import Offer
from ingle.chat.traits import Traits, with_reasoning, with_string_arguments

_EXAMPLE_CALL = {"id": "a1b2c3d4e", "function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}


def adapt(history: list[Json], traits: Traits, strict: bool, asks: bool) -> list[Json]:
    """`strict` is for a template that refused the first attempt: it also alternates turns and fills every field.

    `asks` says that a model will answer the prompt, which is otherwise the record of a finished conversation.
    """
    if any("tool_calls" in message or message["role"] == "tool" for message in history):
        history = _adapt_calls(history, traits, strict)
    if any(message["role"] == "system" for message in history):
        history = _adapt_system(history, traits, asks)
    if strict:
        history = _alternating(history)
    for message in history:
        if message["role"] == "assistant":
            _split_channels(message, traits)
        if reasoning := message.get("reasoning_content"):
            if traits.reasoning_as_part:
                text = {"type": "text", "text": message["content"]}
                message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
            elif strict and "tool_calls" in message:
                message["thinking"], message["content"] = _joined(reasoning, message["content"]), ""
            else:
                message["thinking"] = message["reasoning"] = reasoning
        if "part_fields" in message:
            _restore_part(message, traits)
    if any(message["role"] == "assistant" for message in history) and traits.needs_reasoning:
        return [with_reasoning(message) for message in history]
    return history


def _split_channels(message: Json, traits: Traits) -> None:
    """Reads a turn that a client kept as the model wrote it, with the headers of its messages."""
    thought, content = message.get("reasoning_content", ""), message["content"]
    if "<" not in thought + content or not (markers := traits.reasoning) or not markers.answer:
        return
    syntax = ReplySyntax(traits.dialect, Offer({}), markers)
    if markers.open in thought or markers.answer in thought:
        reply = parse_whole(syntax, thought)
        thought = _joined(reply.reasoning, reply.text)
    if markers.open in content or markers.answer in content:
        reply = parse_whole(syntax, content)
        thought, message["content"] = _joined(thought, reply.reasoning), reply.text
    if thought:
        message["reasoning_content"] = thought


def _restore_part(message: Json, traits: Traits) -> None:
    """Gives the text as a part again, if the template reads fields that its parts had."""
    first, *others = ({key: part[key] for key in part if traits.reads(key)} for part in message.pop("part_fields"))
    if any(other != first for other in others):
        raise InvalidRequestError("the text parts of one message differ in fields that the chat template reads")
    if first and isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]} | first]


def with_tool_prompt(history: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """Describes the tools in the system message, for a template that does not."""
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    prompt = (
        f"You can use these tools, each described in JSON:\n{listing}\n\n"
        f"To use a tool, reply in this form:\n{dialect.write([_EXAMPLE_CALL])}\n"
        "You will then be given its result. If no tool is needed, answer directly."
    )
    if history[0]["role"] != "system":
        return [{"role": "system", "content": prompt}, *history]
    history[0]["content"] = _joined(history[0]["content"], prompt)
    return history


def _adapt_calls(history: list[Json], traits: Traits, strict: bool) -> list[Json]:
    if (traits.arguments and not traits.parallel) or (not traits.arguments and traits.dialect.separator is None):
        history = list(_one_call_per_turn(history))
    short_ids = traits.arguments and not traits.any_id
    names = {}
    follows_call = False  # not so for a result whose call was trimmed from the history
    for message in history:
        follows_call = "tool_calls" in message or (follows_call and message["role"] == "tool")
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
            if short_ids:
                call["id"] = _short_id(call["id"])
        if "tool_calls" in message and not traits.arguments:
            calls = traits.dialect.write(message.pop("tool_calls"))
            message["content"] = _joined(message["content"], calls, gap="\n")
        elif "tool_calls" in message and traits.arguments == "string":
            message["tool_calls"] = [with_string_arguments(call) for call in message["tool_calls"]]
        elif message["role"] == "tool":
            if strict:
                message.setdefault("name", names.get(message.get("tool_call_id"), "tool"))
            if short_ids:
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
            if not (traits.results if follows_call else traits.results_without_calls and not strict):
                message.update(role="user", content=f"<tool_response>\n{message['content']}\n</tool_response>")
    return history


def _one_call_per_turn(history: list[Json]) -> Iterator[Json]:
    index = 0
    while index < len(history):
        message = history[index]
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            index += 1
            continue
        end = end_of_results(history, index)
        results = history[index + 1 : end][::-1]  # the next one is last
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if results and results[-1].get("tool_call_id") == call["id"]:
                yield results.pop()
        yield from reversed(results)
        index = end


def _short_id(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _adapt_system(history: list[Json], traits: Traits, asks: bool) -> list[Json]:
    """A late system message becomes a user message where it stands, so that the prompt before it stays cached."""
    if any(message["role"] == "system" for message in history[1:]) and not traits.late_system:
        leading = next((index for index, message in enumerate(history) if message["role"] != "system"), len(history))
        history = ([_merged(history[:leading])] if leading else []) + history[leading:]
        for message in history[1:]:
            if message["role"] == "system":
                message["role"] = "user"
    if history[0]["role"] != "system":
        return history
    users, last = [message for message in history if message["role"] == "user"], history[-1]["role"]
    if not traits.system or not (users or traits.system_before_result):
        if history[1:2] != users[:1] or not users:
            return [history[0] | {"role": "user"}, *history[1:]]
        host = users[0]
    elif (last == "tool" or (last == "assistant" and asks)) and not traits.system_before_result:
        host = users[-1]
    else:
        return history
    host["content"] = _joined(history[0]["content"], host["content"])
    return history[1:]


def _alternating(history: list[Json]) -> list[Json]:
    """User first, then assistant and user by turns, not counting calls and results. A missing turn is one space."""
    turns: list[Json] = []
    expected = "user"
    for (role, has_calls), run in groupby(history, lambda message: (message["role"], "tool_calls" in message)):
        if role == "assistant" and expected == "user":
            turns.append({"role": "user", "content": " "})
            expected = "assistant"
        if has_calls or role not in ("user", "assistant"):
            turns += run
            continue
        if role != expected:
            turns.append({"role": "assistant", "content": " "})
        merged = _merged(list(run))
        turns.append(merged | {"content": merged["content"] or " "})
        expected = "assistant" if role == "user" else "user"
    return turns


def _merged(messages: list[Json]) -> Json:
    return messages[-1] | {"content": _joined(*(message["content"] for message in messages))}


def _joined(*texts: str, gap: str = "\n\n") -> str:
    return gap.join(text for text in texts if text)
