import contextlib
import dataclasses
import datetime
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from ingle import GrammarError, InvalidRequestError, Options
from ingle.chat.format import ChatFormat
from ingle.chat.schemas import parse_value, read_schema
from ingle.text.tokenizer import Tokenizer
from tests.chat.conversations import call
from tests.chat.samples import BY_NAME, MAY_THINK, PLAIN, THINKING, admits, parse, small_tokenizer, tool, wander

TOKENIZER, PLAIN_TOKENIZER = small_tokenizer(), small_tokenizer(special_markers=False)
both_vocabularies = pytest.mark.parametrize("tokenizer", [TOKENIZER, PLAIN_TOKENIZER], ids=["special", "plain"])
every_dialect = pytest.mark.parametrize("name", BY_NAME)


def prepare(source=PLAIN, dialect="hermes", tokenizer=TOKENIZER, **options):
    return ChatFormat(tokenizer, source, dialect).prepare("hi", Options(**options))


def completion_admits(text, **options):
    return admits(ChatFormat(TOKENIZER, None, None).constrain_completion(Options(**options)), TOKENIZER, text)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    colour: Colour
    branches: list[Tree] = Field(default=[], max_length=2)


class Record(BaseModel):
    id: uuid.UUID
    day: datetime.date
    file: Path
    pair: tuple[bool, float | None]
    counts: dict[str, Annotated[int, Field(ge=0, le=2**63 - 1)]]
    pet: Cat | Dog = Field(discriminator="kind")


@dataclasses.dataclass
class Point:
    x: bool
    label: str


@pytest.mark.parametrize("schema", [Tree, Record, Point, {"type": "object", "properties": {}}, {"enum": [1, "a"]}])
def test_every_walk_through_a_schema_is_valid(schema):
    prepared = prepare(schema=schema, tokenizer=PLAIN_TOKENIZER)
    for seed in range(5):
        text = wander(prepared.new_constraint(), PLAIN_TOKENIZER, seed)
        jsonschema.validate(json.loads(text), read_schema(schema))
        assert isinstance(schema, dict) or isinstance(parse_value(schema, text), schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^\d{2}-\w+$"}, "12-ab", "1-ab"),
        ({"type": "string", "pattern": r"\S"}, " x ", "  "),
        ({"type": "string", "minLength": 2, "maxLength": 10**9}, "ab", "a"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 10**6}, [None], []),
        ({"type": "array", "maxItems": 2**53}, [1], 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**53), 2**64),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 5, -1),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1.5, "a"),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, [1], [1, 1]),
        ({"properties": {"a": {}}}, {"a": 1}, {"a": 1, "b": 1}),
        ({"properties": {"a": {}}, "additionalProperties": True, "type": "object"}, {"a": 1, "b": 1}, 1),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {"const": 1}}}]}, {"a": 1, "b": 1}, {"b": 2}),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}, {}, []),
    ],
)
def test_schema_keywords(schema, good, bad):
    assert completion_admits(json.dumps(good), schema=schema)
    assert not completion_admits(json.dumps(bad), schema=schema)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "(yes|no) [0-9]+"},
        {"regex": r"^(yes|no) \d+$"},
        {"grammar": 'root ::= ("yes" | "no") " " [0-9]+'},
        {"grammar": '\ufeff# saved on Windows\r\nroot ::= word " " [0-9]+\r\n\r\nword ::= "yes" | "no"\r\n'},
        {"grammar": 'root ::= word " " [0-9|#]+\nword ::= "yes" # or\n\n  | "\\n|"\n| "no"'},
        {"grammar": 'start: WORD " " /[0-9]+/\rWORD: "yes" | "no"'},
    ],
)
def test_regex_and_grammar(options):
    assert [completion_admits(text, **options) for text in ("no 12", "no ", "maybe 1")] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"not": {"type": "array"}}}, "not"),
        ({"schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"const": "x" * 2**20}}, "limit"),
        ({"schema": {"$ref": "other.json"}}, "own schema"),
        ({"schema": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}}, "chain"),
        ({"grammar": "start: r0\n" + "".join(f'r{n}: "a" | r{(n + 1) % 9000}\n' for n in range(9000))}, "chain"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_what_cannot_be_enforced_is_named(options, cause):
    with pytest.raises(GrammarError, match=cause):
        prepare(**options).new_constraint()


def test_a_validator_that_refuses_the_reply_is_a_typed_error():
    class Even(BaseModel):
        number: int

        @field_validator("number")
        def check(cls, number):
            raise ValueError("odd")

    with pytest.raises(GrammarError, match="odd"):
        parse_value(Even, '{"number": 1}')


def test_a_key_is_forced_without_advancing():
    constraint = prepare(schema=Dog, tokenizer=PLAIN_TOKENIZER).new_constraint()
    for byte in b'{"':
        constraint.accept(byte)
    forced = constraint.forced()
    assert constraint.forced() == forced
    assert PLAIN_TOKENIZER.decode(forced) == "kind"


def test_markers_are_forced_as_their_own_tokens_or_not_at_all():
    constraint = prepare(dialect="deepseek-v3.1", tools=[tool("ls")], tool_choice="ls").new_constraint()
    for token in TOKENIZER.encode("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>ls<｜tool▁sep｜>{}", special="all"):
        assert TOKENIZER.decode(constraint.forced()) in ("", "s")
        constraint.accept(token)
    assert constraint.forced() == []  # either of two markers may follow


@both_vocabularies
def test_a_schema_begins_after_reasoning(tokenizer):
    def ok(text, source, **options):
        return admits(prepare(source, tokenizer=tokenizer, schema=Dog, **options).new_constraint, tokenizer, text)

    answer = '{"kind": "dog"}'
    assert ok(f"Free <text>\n</think>\n\n{answer}", THINKING, thinking=True)
    assert not ok("Free text", THINKING, thinking=True)
    assert not ok("Free text</think>x", THINKING, thinking=True)
    assert ok(answer, THINKING, thinking=False)
    assert ok(answer, MAY_THINK)
    assert ok(f"<think>\nFree</think>{answer}", MAY_THINK)
    assert not ok(f"<think>Free</think>{answer}", MAY_THINK, thinking=False)


@both_vocabularies
@pytest.mark.parametrize(("dialect", "start"), [("hermes", "<think>"), ("harmony", "<|channel|>analysis<|message|>")])
def test_the_budget_ends_reasoning(tokenizer, dialect, start):
    prepared = prepare(MAY_THINK, dialect, tokenizer, schema=Dog, reasoning_budget=3)
    output = wander(prepared.new_constraint(), tokenizer, 0, start=start + "abc")
    text, reasoning, calls = parse(prepared, output)
    assert (json.loads(text), reasoning, calls) == ({"kind": "dog"}, "abc", [])


def test_thinking_off_closes_a_block_that_the_template_always_opens():
    prepared = prepare(MAY_THINK + "<think>", thinking=False)
    assert TOKENIZER.decode(prepared.token_ids).endswith("<think>\n</think>")
    assert parse(prepared, "\n\nYes") == ("Yes", "", [])


TOOLS = [
    tool("ls"),
    tool(
        "ls_all",
        ["code", "mode", "tree"],
        code={"type": "string", "pattern": "^[0-9]{2}$"},
        note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        mode={"enum": ["7", 8, True]},
        size={"type": "integer", "minimum": 1, "maximum": 9},
        tags={"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 3},
        tree={"$ref": "#/$defs/Tree"},
    ),
]
TOOLS[1]["function"]["parameters"]["$defs"] = Tree.model_json_schema()["$defs"]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
GOOD = call("abcdefghi", "ls_all", code="42", mode=8, tags=["é"], tree={"colour": "red"})


@both_vocabularies
@every_dialect
def test_every_required_call_is_valid_in_the_models_syntax(name, tokenizer):
    prepared = prepare(dialect=name, tokenizer=tokenizer, tools=TOOLS, tool_choice="required", thinking=False)
    for seed in range(5):
        output = wander(prepared.new_constraint(), tokenizer, seed, limit=5000)
        text, _, calls = parse(prepared, output)
        assert calls and not text, output
        for each in calls:
            jsonschema.validate(each.arguments, SCHEMAS[each.name])


@both_vocabularies
@every_dialect
def test_text_is_free_until_a_call_opens(name, tokenizer):
    dialect = BY_NAME[name]
    new = prepare(dialect=name, tokenizer=tokenizer, tools=TOOLS).new_constraint
    lead = "Let me see. " if dialect.lead else ""
    assert admits(new, tokenizer, "No <tool> needed.")
    assert admits(new, tokenizer, lead + dialect.write([GOOD]))
    assert not admits(new, tokenizer, lead + dialect.write([GOOD]).replace("42", "4x"))
    assert admits(new, tokenizer, f"{lead}{dialect.write([GOOD])}\nDone.")
    # With no marker, JSON that names no tool is an answer.
    assert admits(new, tokenizer, lead + dialect.write([call("abcdefghi", "rm")])) == (not dialect.lead)
    assert not admits(new, tokenizer, lead + dialect.write([GOOD]).partition("42")[0])


@every_dialect
def test_with_tools_and_a_schema_the_reply_is_a_call_or_the_answer(name):
    prepared = prepare(dialect=name, tools=TOOLS, schema={"properties": {"name": {"type": "string"}}})
    lead = "<|channel|>final<|message|>" * (name == "harmony")
    assert admits(prepared.new_constraint, TOKENIZER, lead + '{"name": "ls"}')
    assert parse(prepared, lead + '{"name": "ls"}') == ('{"name": "ls"}', "", [])
    assert admits(prepared.new_constraint, TOKENIZER, written := BY_NAME[name].write([GOOD]))
    assert parse(prepared, written)[2][0].arguments == GOOD["function"]["arguments"]


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder"])
def test_a_sentencepiece_vocabulary_gets_no_stray_space(name, shared_data):
    tokenizer = Tokenizer.load(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf")
    prepared = prepare(dialect=name, tokenizer=tokenizer, tools=[tool("list_all_files")], tool_choice="required")
    constraint, start = prepared.new_constraint(), BY_NAME[name].opening + "l"
    for byte in start.encode():
        constraint.accept(byte + 3)  # after <unk>, <s> and </s>
    forced = constraint.forced()
    assert b"".join(map(tokenizer.token_bytes, forced)).startswith(b"ist_all_")
    assert len(forced) < 8  # words, not single bytes


def test_a_token_cannot_run_past_a_marker_into_nonsense():
    tokenizer = PLAIN_TOKENIZER
    new = prepare(tokenizer=tokenizer, tools=TOOLS).new_constraint
    assert admits(new, tokenizer, '<tool_call>\n{"name', and_ends=False)
    assert not admits(new, tokenizer, "<tool_call>x", and_ends=False)
    assert admits(new, tokenizer, "<other>x")


@both_vocabularies
def test_tool_choice_and_parallel_calls(tokenizer):
    def ok(calls, **options):
        new = prepare(tokenizer=tokenizer, tools=TOOLS, **options).new_constraint
        return admits(new, tokenizer, BY_NAME["hermes"].write(calls) if calls else "Text")

    named = {"type": "function", "function": {"name": "ls_all"}}
    assert ok([GOOD, GOOD]) and not ok([GOOD, GOOD], parallel_tool_calls=False)
    assert ok([GOOD], tool_choice=named) and not ok([call("1", "ls")], tool_choice=named)
    assert ok([], tool_choice="none") and not ok([GOOD], tool_choice="none")
    assert not ok([], tool_choice="required")
    assert ok([GOOD], schema=Dog) and not ok([], schema=Dog)
    for options in ({"tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "rm"}):
        with pytest.raises(InvalidRequestError, match="tool_choice"):
            prepare(**options)


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "string", "pattern": "^(?!x)"}, "y", "look-around|regex"),
        ({"$ref": "#/$defs/absent"}, 1, "absent"),
    ],
)
def test_only_a_strict_tool_must_be_enforceable(name, schema, value, cause):
    ordinary = tool("f", ["x"], x=schema)
    new = prepare(dialect=name, tools=[ordinary], tool_choice="required").new_constraint
    assert admits(new, TOKENIZER, BY_NAME[name].write([call("1", "f", x=value)]))
    with pytest.raises(GrammarError, match=cause):
        prepare(dialect=name, tools=[ordinary["function"] | {"strict": True}]).new_constraint()


KEYWORDS = [
    "type",
    "properties",
    "required",
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "enum",
    "const",
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minimum",
    "maximum",
    "x",
]
SCALARS = ["string", "integer", "array", "object", "#", "#/properties/x", "x", "^a$", "", 0, 2, -1, 1e99, True, False]
ODD_SCHEMAS = st.recursive(
    st.sampled_from([*SCALARS, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=150)
@given(ODD_SCHEMAS, st.sampled_from(["hermes", "qwen3-coder", "deepseek-v4", "gemma4", "lfm2"]))
def test_an_ordinary_tool_works_whatever_its_schema(schema, name):
    odd = {"name": "f", "parameters": {"properties": {"x": schema}}}
    prepared = prepare(dialect=name, tools=[odd], tool_choice="required", thinking=False, parallel_tool_calls=False)
    output = wander(prepared.new_constraint(), TOKENIZER, 0, limit=100)
    assert output is None or [each.name for each in parse(prepared, output)[2]] == ["f"]
    with contextlib.suppress(GrammarError):
        prepare(schema=odd["parameters"]).new_constraint()
