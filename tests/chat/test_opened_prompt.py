"""A template whose prompt ends with the opening of a call, so that the model first names a tool or the reader."""

import pytest

from ingle import Options
from ingle.chat.format import ChatFormat
from tests.chat.samples import admits, parse, small_tokenizer, tool, wander

ADDRESSED = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '@@reader\n' if m.role == 'assistant' and m.content }}{{ m.content }}"
    "{% for t in m.tool_calls or [] %}@@{{ t.function.name }}\n{{ t.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n@@{% endif %}"
)
TOKENIZER, TOOLS = small_tokenizer(), [tool("read", ["on"], on="boolean")]
CALL = 'read\n{"on": true}'


def prepare(**options):
    return ChatFormat(TOKENIZER, ADDRESSED, None).prepare("hi", Options(**options))


@pytest.mark.parametrize(
    ("options", "output", "text", "calls"),
    [
        ({}, "reader\nHello", "Hello", 0),
        ({"tools": TOOLS}, "reader\nHello", "Hello", 0),
        ({"tools": TOOLS}, f"{CALL}@@{CALL}", "", 2),
        ({"tools": TOOLS}, f"reader\nWait@@{CALL}", "Wait", 1),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL, "", 1),
        ({"tools": TOOLS, "regex": "[0-9]+"}, CALL, "", 1),
        ({"tools": TOOLS, "regex": "[0-9]+"}, "reader\n12", "12", 0),
    ],
)
def test_a_reply_is_admitted_and_read(options, output, text, calls):
    prepared = prepare(**options)
    assert not options or admits(prepared.new_constraint, TOKENIZER, output)
    read_text, _, read_calls = parse(prepared, output)
    assert (read_text, [(call.name, call.arguments) for call in read_calls]) == (text, [("read", {"on": True})] * calls)


@pytest.mark.parametrize(
    ("choice", "output"),
    [("auto", 'read\n{"on": 1}'), ("auto", "write\n{}"), ("none", CALL), ("required", "reader\nNo")],
)
def test_what_is_not_offered_cannot_be_written(choice, output):
    assert not admits(prepare(tools=TOOLS, tool_choice=choice).new_constraint, TOKENIZER, output)


@pytest.mark.parametrize("seed", range(5))
def test_a_required_call_is_always_read(seed):
    prepared = prepare(tools=TOOLS, tool_choice="required")
    text, _, calls = parse(prepared, wander(prepared.new_constraint(), TOKENIZER, seed))
    assert (text, {call.name for call in calls}) == ("", {"read"})


def test_output_with_no_recipient_is_kept_as_text():
    assert parse(prepare(tools=TOOLS), "Hello")[0] == "Hello"
