import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ingle.chat.cursor import Cursor
from ingle.chat.dialects import ANALYSIS, DIALECTS, HARMONY, THINK, atoms
from ingle.chat.parser import ReplyParser, ReplySyntax
from ingle.chat.tools import Offer, read_tools
from tests.chat.conversations import call
from tests.chat.samples import BY_NAME, fold, read, tool

TOOLS = read_tools(
    [
        tool("note", text="string"),
        tool("save", body="string"),
        tool("ls", dir="string"),
        tool("ls_all"),
        tool("ping"),
        tool("a"),
        tool("b"),
        tool("set", zip="string", flag="string", count="integer", on="boolean", tags="array", rest="object"),
        tool("maybe", text={"anyOf": [{"type": "string"}, {"type": "null"}]}, size={"type": ["integer", "string"]}),
    ]
)
LS = ("ls", {"dir": "src"})
LS_JSON = '{"name":"ls","arguments":{"dir":"src"}}'
every_dialect = pytest.mark.parametrize("name", BY_NAME)


def syntax(name, tools=TOOLS, parallel=True, **fields):
    dialect = BY_NAME[name]
    return ReplySyntax(dialect, Offer(tools, parallel=parallel), ANALYSIS if dialect is HARMONY else THINK, **fields)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", f"<tool_call>{LS_JSON}</tool_call>"),
        ("hermes", '<tool_call>\n{"arguments": {"dir": "src"}, "name": "ls"}\n</tool_call>\n'),
        ("llama3", '{"name": "ls", "parameters": {"dir": "src"}}'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "ls", "parameters": {"dir": "src"}}'),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "ls", "arguments": {"dir": "src"}, "id": "abcdefghi"}]'),
        ("granite", f"<|tool_call|>[{LS_JSON}]"),
        ("ministral", '[TOOL_CALLS]ls[ARGS]{"dir": "src"}'),
        ("mistral-small", '[TOOL_CALLS]ls[CALL_ID]a1b2c3d4e[ARGS]{"dir": "src"}'),
        ("mistral-small", '[TOOL_CALLS]ls[ARGS]{"dir": "src"}'),
        ("gemma4", '<|tool_call>call:ls{dir:<|"|>src<|"|>}<tool_call|>'),
        ("glm4.6", "<tool_call>ls<arg_key>dir</arg_key><arg_value>src</arg_value></tool_call>"),
        ("lfm2", "<|tool_call_start|>[ls(dir='src')]<|tool_call_end|>"),
        ("harmony", ' to=functions.ls<|channel|>commentary json<|message|>{"dir":"src"}'),
        ("harmony", '<|channel|>commentary to=functions.ls<|constrain|>json<|message|>{"dir":"src"}'),
        ("harmony", '<|channel|>commentary to=functions.ls json<|message|>{"dir":"src"}<|call|>'),
    ],
)
def test_a_call_as_models_write_it(name, output):
    assert read(syntax(name), output) == ("", "", [(*LS, None)])


@every_dialect
def test_a_dialect_reads_what_it_writes(name):
    body = "é🌵 \"q\" 's' \\n\n  def f():\n\treturn {[(\n</tool_call> </think> <|channel|> </parameter> [ARGS] ```\n"
    values = {"zip": "00420", "flag": "false", "count": 7, "on": True, "tags": [1.5, None], "rest": {"k": {"x": ["}"]}}}
    calls = [call("abcdefghi", "save", body=body), call("abcdefghj", "set", **values), call("abcdefghk", "ls_all")]
    expected = [(each["function"]["name"], each["function"]["arguments"], None) for each in calls]
    assert read(syntax(name), BY_NAME[name].write(calls)) == ("", "", expected)


def test_brackets_and_closers_inside_strings():
    output = '{"name":"note","parameters":{"text":"end } here ]"}}'
    assert read(syntax("llama3"), output) == ("", "", [("note", {"text": "end } here ]"}, None)])
    output = '<tool_call>{"name":"note","arguments":{"text":"a</tool_call>b"}}</tool_call>'
    assert read(syntax("hermes"), output) == ("", "", [("note", {"text": "a</tool_call>b"}, None)])


def test_reasoning_text_and_two_calls():
    block = f"<tool_call>\n{LS_JSON}\n</tool_call>"
    output = f"<think>\nLook first.\n</think>\n\nOne moment.\n{block}\n{block}\nDone."
    assert read(syntax("hermes"), output) == ("One moment.\nDone.", "Look first.", [(*LS, None)] * 2)
    assert read(syntax("hermes", parallel=False), block + block) == (block, "", [(*LS, None)])


@every_dialect
def test_a_call_cut_anywhere_is_kept_as_text_or_is_whole(name):
    output = BY_NAME[name].write([call("abcdefghi", "save", body="half")])
    for end in range(len(output)):
        text, _, calls = fold(syntax(name), [output[:end]], truncated=True)
        assert (text, [found[:2] for found in calls]) in [(output[:end], []), ("", [("save", {"body": "half"})])]
        assert not calls or end > output.index("half")


@every_dialect
@pytest.mark.parametrize(
    ("output", "rule"),
    [
        (LS_JSON, "bare_json"),
        (f"[{LS_JSON}]", "bare_json"),
        (f"```json\n{LS_JSON}\n```", "fenced_json"),
        (json.dumps({"name": "ls", "arguments": '{"dir": "src"}'}), "bare_json"),
    ],
)
def test_json_is_recovered_only_for_an_offered_tool(name, output, rule):
    assert read(syntax(name), output) == ("", "", [(*LS, rule)])
    assert fold(syntax(name, tools={}), output) == (output, "", [])
    assert fold(syntax(name), other := output.replace("ls", "rm")) == (other, "", [])


@pytest.mark.parametrize(
    "output",
    [
        " plain, with <think> in prose \n",
        '{"name": "ls"}',
        '{"name": "ls", "description": "a definition", "parameters": {}}',
        "```python\nx = {1: [2]}\n```",
        '<tool_call>{"name":"rm","arguments":{}}</tool_call>',
        '<tool_call>{"name":"ls","dir":"src"}</tool_call>',
        '<tool_call>{"name":"ls","arguments":{"dir":NaN}}</tool_call>',
        '<tool_call>{"name":"ls","arguments":{"dir":1e999}}</tool_call>',
        '<tool_call>{"name":"ls","arguments":{"dir":"\\ud800"}}</tool_call>',
        '<tool_call>{"name":"ls","arguments":{"dir":' + "[" * 500 + "]" * 500 + "}}</tool_call>",
    ],
)
def test_what_is_no_call_comes_back_unchanged(output):
    assert read(syntax("hermes"), output) == (output, "", [])


def test_small_slips_are_repaired_and_named():
    output = "Checking.\n\n<function=ls>\n<parameter=dir>\nsrc\n</parameter>\n</function>\n</tool_call>"
    assert read(syntax("qwen3-coder"), output) == ("Checking.", "", [(*LS, "missing_opener")])
    assert read(syntax("hermes"), f"<tool_call>{LS_JSON}")[2] == [(*LS, "missing_closer")]
    output = "<tool_call>{'name': 'ls', 'arguments': {'dir': 'src',}}</tool_call>"
    assert read(syntax("hermes"), output)[2] == [(*LS, "loose_json")]


@pytest.mark.parametrize("name", ["qwen3-coder", "glm4.6"])
@pytest.mark.parametrize(
    ("tool_name", "written", "expected"),
    [
        ("set", {"zip": "00420", "flag": "false", "count": "7"}, {"zip": "00420", "flag": "false", "count": 7}),
        ("set", {"count": "seven", "on": "3", "tags": "[1,"}, {"count": "seven", "on": "3", "tags": "[1,"}),
        ("set", {"on": "True", "rest": "{'k': None}"}, {"on": True, "rest": {"k": None}}),
        ("save", {"body": "    if x:\n        y\n"}, {"body": "    if x:\n        y\n"}),
        ("maybe", {"text": "null", "size": "12"}, {"text": None, "size": 12}),
        ("maybe", {"text": "12", "size": "big"}, {"text": "12", "size": "big"}),
    ],
)
def test_tagged_values_take_their_declared_types(name, tool_name, written, expected):
    output = BY_NAME[name].write([call("id", tool_name, **written)])
    assert json.dumps(read(syntax(name), output)[2]) == json.dumps([(tool_name, expected, None)])


def test_a_call_in_open_reasoning_counts_only_if_it_ends_the_turn():
    opened = syntax("qwen3-coder", prompt_end="open")
    block = BY_NAME["qwen3-coder"].write([call("id", "ls", dir="src")])
    assert read(opened, f"I should look.\n\n{block}") == ("", "I should look.", [(*LS, None)])
    assert read(opened, f"Maybe {block} or not.\n</think>\n\nNo.") == ("No.", f"Maybe {block} or not.", [])
    assert read(opened, f"Maybe {block}", truncated=True) == ("", f"Maybe {block}", [])


def test_harmony_channels():
    output = (
        "<|channel|>analysis<|message|>Think {a}.<|end|><|start|>assistant<|channel|>analysis<|message|>More.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Answer."
    )
    assert read(syntax("harmony"), output) == ("Answer.", "Think {a}.\nMore.", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.ping<|channel|>commentary json<|message|>",
        "<|channel|>commentary<|channel|>commentary to=functions.ping json<|message|>",
        "<|channel|>commentaryto=functions.ping json<|message|>",
        "<|channel|>commentary to=functions.pingjson<|message|>",
        "<|start|>assistantto=functions.ping<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.ping json",
        "<|channel|>commentary?? to=functions.ping input<|message|>",
    ],
)
def test_a_malformed_harmony_header_is_recovered(header):
    assert read(syntax("harmony"), header + "{}") == ("", "", [("ping", {}, "harmony_header")])
    assert read(syntax("harmony", tools={}), header + "{}") == (header + "{}", "", [])


def test_harmony_prose_is_not_taken_for_a_call():
    malformed = '<|channel|>commentary to=functions.b<|channel|>commentary<|message|>{"x": 1}'
    found = ("b", {"x": 1}, "harmony_header")
    output = f"Not to=functions.a this time. {malformed} and so }} ends"
    assert read(syntax("harmony"), output) == ("Not to=functions.a this time. and so } ends", "", [found])
    assert read(syntax("harmony"), f"{malformed}<|start|>assistant{malformed}") == ("", "", [found] * 2)
    assert read(syntax("harmony"), f"Not to=functions.a {malformed}")[2] == [found]


def test_constrained_text_keeps_its_markers_and_spaces():
    answer = f" <think> <tool_call>{LS_JSON}</tool_call> "
    assert read(syntax("hermes", verbatim=True), f"<think>Hm</think>\n\n{answer}") == (answer, "Hm", [])


def test_text_streams_as_soon_as_it_cannot_be_a_marker():
    parser = ReplyParser(syntax("hermes"))
    pushed = ["".join(event.text for event in parser.push(piece)) for piece in ("Use", " <tool", "s> {", "x: 1")]
    assert pushed == ["Use", "", " <tools>", " {x: 1"]


def _fragments(dialect):
    marks = [atom for literal in dialect.literals for atom in atoms(literal)]
    whole = dialect.write([call("abcdefghi", "set", zip="1", count=2)])
    others = ["<think>", "</think>", "<|end|>", "analysis", "```", "ls", LS_JSON, '"name"', *"{}[]()\"'\\:,= \n"]
    cuts = st.tuples(st.integers(0, len(whole)), st.integers(0, len(whole))).map(lambda at: whole[at[0] : at[1]])
    return st.lists(st.sampled_from([*marks, *others, whole]) | cuts | st.text(max_size=3), max_size=20)


@settings(max_examples=600)
@given(st.sampled_from(DIALECTS).flatmap(lambda d: st.tuples(st.just(d), _fragments(d))), st.booleans(), st.data())
def test_any_output_parses_alike_however_it_is_split(sample, truncated, data):
    dialect, pieces = sample
    state = data.draw(st.sampled_from(["none", "open", "closed"]))
    reply = syntax(dialect.name, prompt_end=state, verbatim=data.draw(st.booleans()))
    output = "".join(pieces)
    text, reasoning, calls = whole = fold(reply, [output], truncated)
    assert fold(reply, pieces, truncated) == whole == fold(reply, output, truncated)
    if not calls and dialect is not HARMONY:
        assert _visible(reasoning + text) == _visible(output)


def _visible(text):
    return "".join(text.replace("<think>", "").replace("</think>", "").split())


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("hermes", '<tool_call>{"name":"ls","arguments":{"dir":\'x'),
        ("hermes", '{"name":"'),
        ("hermes", "[ "),
        ("qwen3-coder", "<tool_call><function=ls><parameter=dir>"),
        ("harmony", "<|channel|>"),
    ],
)
def test_work_is_linear_on_calls_that_never_end(name, unit, monkeypatch):
    monkeypatch.setattr("ingle.chat.parser._FREE_REREADING", 0)
    looks = []
    ahead = Cursor._ahead
    monkeypatch.setattr(Cursor, "_ahead", lambda self, count: looks.append(count) or ahead(self, count))
    output = unit * 1000
    assert fold(syntax(name), [output]) == (output, "", [])
    assert len(looks) < 30 * len(output)
