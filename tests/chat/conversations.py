"""Conversations that are rendered both by ingle and, in record_transformers.py, by transformers."""

import hashlib

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Tells the weather <now> & later, in °C.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where"},
                "days": {"type": "integer", "description": "How far ahead"},
                "unit": {"type": "string", "enum": ["c", "f"], "description": "Scale"},
            },
            "required": ["city"],
        },
    },
}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name="get_weather", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


RULE, QUESTION = say("system", "Be brief."), say("user", "Is it warm in Zürich?")
CHAT = [QUESTION, say("assistant", "It is mild."), say("user", "And\ntomorrow? ")]
ONE_CALL = [
    QUESTION,
    say("assistant", "", tool_calls=[call("abc123XYZ", city="Bern", days=2)]),
    say("tool", "twelve degrees", tool_call_id="abc123XYZ", name="get_weather"),
]
TWO_CALLS = [
    QUESTION,
    say("assistant", "", tool_calls=[call("abc123XYZ", city="Bern"), call("def456UVW", city="Oslo")]),
    say("tool", "twelve degrees", tool_call_id="abc123XYZ"),
    say("tool", "three degrees", tool_call_id="def456UVW"),
    say("assistant", "Both are cool."),
    say("user", "Thanks"),
]
REASONED = [QUESTION, say("assistant", "It is mild.", reasoning_content="Spring, so mild."), say("user", "Thanks")]

# name: (messages, the other arguments of `render`)
CASES = {
    "question": ([QUESTION], {}),
    "system": ([RULE, QUESTION], {}),
    "chat": ([RULE, *CHAT], {}),
    "finished": (CHAT[:2], {"add_generation_prompt": False}),
    "thinking on": (CHAT, {"enable_thinking": True}),
    "thinking off": (CHAT, {"enable_thinking": False}),
    "reasoned": (REASONED, {}),
    "tools": ([RULE, QUESTION], {"tools": [WEATHER]}),
    "one call": (ONE_CALL, {"tools": [WEATHER]}),
    "two calls": ([RULE, *TWO_CALLS], {"tools": [WEATHER]}),
}
FIXED = {"strftime_now": lambda pattern: "2025-01-02", "functions": "[]", "datetime": "today"}


def texts_of(messages, tools=()):
    """What a prompt must contain if nothing was lost."""
    yield from (tool["function"]["description"][:17] for tool in tools)
    for message in messages:
        yield message["content"].strip()
        yield from (each["function"]["arguments"]["city"] for each in message.get("tool_calls", ()))


def digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:12]
