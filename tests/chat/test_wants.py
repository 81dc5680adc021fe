"""Things that models have wanted to write, and a constraint once turned into something else."""

import json

import pytest

from ingle import Options
from ingle.chat.format import ChatFormat
from tests.chat.conversations import call
from tests.chat.samples import BY_NAME, MAY_THINK, PLAIN, admits, parse, small_tokenizer, tool

TOOLS = [
    tool("read", ["path"], path="string", offset="integer", limit="integer"),
    tool("link", links={"type": "object", "additionalProperties": {"type": "string"}}),
    tool("wide", ["key70"], **{f"key{number}": "integer" for number in range(80)}),
]
both_vocabularies = pytest.mark.parametrize(
    "tokenizer", [small_tokenizer(), small_tokenizer(False)], ids=["special", "plain"]
)


def written(tokenizer, dialect, output, source=PLAIN, **options):
    """What the parser gives if the constraint lets the output through."""
    prepared = ChatFormat(tokenizer, source, dialect).prepare("hi", Options(**{"tools": TOOLS} | options))
    if not admits(prepared.new_constraint, tokenizer, output):
        return None
    text, _, calls = parse(prepared, output)
    return text, [(each.arguments, each.recovered_by) for each in calls]


def qwen(body):
    return f"<tool_call>\n<function=read>\n{body}</function>\n</tool_call>"


PATH = "<parameter=path>\na\n</parameter>\n"


@both_vocabularies
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("dialect", "output", "calls"),
    [
        (
            "hermes",
            r'<tool_call>{"name":"read","arguments":{"path":"Z\u00fcrich"}}',
            [({"path": "Zürich"}, "missing_closer")],
        ),
        (
            "hermes",
            r'<tool_call>{"name":"read","arguments":{"path":"C:\users\d"}}</tool_call>',
            [({"path": r"C:\users\d"}, "loose_json")],
        ),
        ("hermes", '<tool_call>{"name":"link"}</tool_call>', [({}, None)]),
        (
            "hermes",
            '<tool_call>{"type":"function","function":{"name":"link","parameters":{}}}</tool_call>',
            [({}, None)],
        ),
        (
            "hermes",
            '<tool_call>{"name":"wide","arguments":{"key79":1,"key70":2,"key0":3}}</tool_call>',
            [({"key79": 1, "key70": 2, "key0": 3}, None)],
        ),
        (
            "qwen3-coder",
            qwen("<parameter=path>\na </parameter> b\n</parameter>\n"),
            [({"path": "a </parameter> b"}, None)],
        ),
        (
            "qwen3-coder",
            qwen("<parameter=path>\n<a>\n</parameter>\n</a>\n</parameter>\n"),
            [({"path": "<a>\n</parameter>\n</a>"}, None)],
        ),
        ("qwen3-coder", qwen("<parameter=path>\na\n"), [({"path": "a"}, "missing_closer")]),
        ("qwen3-coder", qwen(PATH + "<parameter=limit>\n5\n"), [({"path": "a", "limit": 5}, "missing_closer")]),
        (
            "qwen3-coder",
            qwen("<parameter=path>\nb\n") + "\n" + qwen(PATH),
            [({"path": "b"}, "missing_closer"), ({"path": "a"}, None)],
        ),
        ("qwen3-coder", qwen(PATH).removeprefix("<tool_call>\n"), [({"path": "a"}, "missing_opener")]),
        ("glm5", "<tool_call>read<arg_key>path</arg_key><arg_value>a</tool_call>", [({"path": "a"}, "missing_closer")]),
        (
            "gemma4",
            '<|tool_call>call:link{links:{First Step:<|"|>a<|"|>}}<tool_call|>',
            [({"links": {"First Step": "a"}}, None)],
        ),
        (
            "lfm2",
            "<|tool_call_start|>[read(limit=1,path='it's')]<|tool_call_end|>",
            [({"limit": 1, "path": "it's"}, None)],
        ),
        (
            "harmony",
            ' to=functions.read<|channel|>commentary <|constrain|> json<|message|>{"path":"a"}',
            [({"path": "a"}, None)],
        ),
    ],
)
def test_a_call(tokenizer, choice, dialect, output, calls):
    assert written(tokenizer, dialect, output, tool_choice=choice) == ("", calls)


@pytest.mark.parametrize("dialect", BY_NAME)
def test_arguments_come_in_any_order_once_each_with_the_required_ones(dialect):
    def attempt(**arguments):
        output = BY_NAME[dialect].write([call("abcdefghi", "read", **arguments)]).replace("again", "limit")
        return written(small_tokenizer(), dialect, output, tool_choice="read")

    assert attempt(limit=2, path="a", offset=1) == ("", [({"path": "a", "limit": 2, "offset": 1}, None)])
    assert attempt(limit=2) is None
    assert attempt(path="a", limit=1, again=2) is None


def test_a_whole_float_is_an_integer_where_the_tool_wants_one():
    output = '<tool_call>{"name":"read","arguments":{"path":"a","limit":3.0,"offset":1e3}}</tool_call>'
    assert (
        json.dumps(written(small_tokenizer(), "hermes", output)[1][0][0]) == '{"path": "a", "limit": 3, "offset": 1000}'
    )


@both_vocabularies
def test_markers_that_cannot_be_taken_back_spoil_no_value(tokenizer):
    options = {"tools": [tool("read", ["path", "to"], path="string", to="string")]}
    to = "<parameter=to>\nb\n</parameter>\n"
    expected = ("", [({"path": "a", "to": "b"}, "stray_marker")])
    assert written(tokenizer, "qwen3-coder", qwen(PATH), **options) is None
    assert written(tokenizer, "qwen3-coder", f"{qwen(PATH)}\n{to}</function>\n</tool_call>", **options) == expected
    assert written(tokenizer, "qwen3-coder", qwen(PATH + to + "<parameter="), **options) == expected


@both_vocabularies
@pytest.mark.parametrize(
    ("dialect", "answer"),
    [
        ("hermes", "Calls go in `<tool_call>` tags, as in <tool_call></tool_call>. The <tool_call> tag is <tool_call>"),
        ("qwen3-coder", "Write <function=name> to call one."),
        ("llama3", '{"name": "Alice", "age": 3} and {"name": "read", "size": 1}'),
        ("harmony", "It goes to=functions.name, in short."),
    ],
)
def test_an_answer_may_mention_a_marker(tokenizer, dialect, answer):
    assert written(tokenizer, dialect, answer) == (answer, [])


def test_reasoning_opens_only_where_the_template_has_it():
    tokenizer, output = small_tokenizer(), "<think>Hm</think>Oslo"  # the vocabulary has the markers
    assert written(tokenizer, None, output, PLAIN, tools=[], regex="[A-Z][a-z]+") is None
    assert written(tokenizer, None, output, MAY_THINK, tools=[], regex="[A-Z][a-z]+") == ("Oslo", [])


def test_a_schema_may_be_laid_out_freely_and_is_given_on_one_line():
    schema, value = {"properties": {"a": {}, "b": {}}}, {"a": [1, "x,\n  y"], "b": {}}
    output = f" {json.dumps(value, indent=2)}\n"
    prepared = ChatFormat(small_tokenizer(), PLAIN, None).prepare("hi", Options(schema=schema))
    assert written(small_tokenizer(), None, output, tools=[], schema=schema) == (json.dumps(value), [])
    parser = prepared.new_parser()
    assert "".join(event.text for char in output for event in parser.push(char)) == json.dumps(value)
