"""The law of constraints: what the parser reads as a valid call or answer can be written, and gives the same values.

And its converse: whatever can be written is read as a valid call or answer.
"""

import json
import random
from functools import cache

import jsonschema
import pytest

from ingle import Options
from ingle.chat.format import ChatFormat
from ingle.chat.literals import JSON
from tests.chat.samples import BY_NAME, INVENTED, PLAIN, admits, parse, small_tokenizer, wander
from tests.chat.spellings import Speller, object_example

TOKENIZERS = small_tokenizer(), small_tokenizer(special_markers=False)
SEEDS = range(25)
every_syntax = pytest.mark.parametrize("name", [*BY_NAME, *INVENTED])


@cache
def chat_format(name, tokenizer):
    return ChatFormat(tokenizer, INVENTED.get(name, PLAIN), None if name in INVENTED else name)


def case(name, seed):
    """A prepared request with two tools, their schemas, the calls that a model means, and its spelling of them."""
    rng = random.Random(f"{name} {seed}")
    tokenizer, choice = rng.choice(TOKENIZERS), rng.choice(["auto", "required"])
    examples = {tool: object_example(rng) for tool in ("edit", "edit_all")}
    tools = [{"name": tool, "parameters": schema, "strict": True} for tool, (schema, _) in examples.items()]
    chat = chat_format(name, tokenizer)
    dialect = chat.template.traits.dialect
    calls = [(tool, value) for tool, (_, value) in examples.items()][: rng.choice([1, 2])]
    written = Speller(rng, dialect.notation).calls(dialect, calls)
    schemas = {tool: schema for tool, (schema, _) in examples.items()}
    return (
        lambda choice=choice: chat.prepare("hi", Options(tools=tools, tool_choice=choice)),
        tokenizer,
        schemas,
        calls,
        written,
    )


def assert_valid_calls(prepared, output, schemas):
    text, _, calls = parse(prepared, output)
    assert calls and not text.strip(), output
    for call in calls:
        jsonschema.validate(call.arguments, schemas[call.name], format_checker=jsonschema.FormatChecker(["date"]))


@every_syntax
def test_every_spelling_of_a_valid_call_can_be_written_and_is_read_alike(name):
    for seed in SEEDS:
        prepare, tokenizer, _, calls, written = case(name, seed)
        prepared = prepare()
        text, _, read = parse(prepared, written)
        assert (text, [(call.name, call.arguments) for call in read]) == ("", calls), written
        assert admits(prepared.new_constraint, tokenizer, written), written


@every_syntax
def test_a_damaged_call_is_refused_or_still_valid(name):
    for seed in SEEDS[::3]:
        prepare, tokenizer, schemas, _, written = case(name, seed)
        prepared, rng = prepare("required"), random.Random(seed)
        for _ in range(10):
            cut, source = rng.randrange(len(written)), rng.randrange(len(written))
            damaged = (
                written[:cut] + written[source:][: rng.choice([0, 1, 12])] + written[cut:][rng.choice([0, 1, 12]) :]
            )
            if admits(prepared.new_constraint, tokenizer, damaged):
                assert_valid_calls(prepared, damaged, schemas)


@every_syntax
def test_every_way_on_from_part_of_a_call_is_valid(name):
    for seed in SEEDS[::5]:
        prepare, tokenizer, schemas, _, written = case(name, seed)
        prepared, start = prepare("required"), written[: random.Random(seed).randrange(len(written))]
        if output := wander(prepared.new_constraint(), tokenizer, seed, start, limit=len(start) + 400):
            assert_valid_calls(prepared, output, schemas)


@pytest.mark.parametrize("name", ["hermes", "llama3", "harmony", "addressed", "channels"])
def test_every_spelling_of_a_valid_answer_can_be_written_and_is_read_alike(name):
    for seed in SEEDS:
        rng = random.Random(f"{name} {seed}")
        tokenizer, (schema, value) = rng.choice(TOKENIZERS), object_example(rng)
        chat = chat_format(name, tokenizer)
        prepared = chat.prepare("hi", Options(schema=schema, tools=[{"name": "edit"}] * rng.randrange(2)))
        frame = chat.template.traits.reasoning
        written = (frame.answer if frame else "") + Speller(rng, JSON).value(value)
        assert admits(prepared.new_constraint, tokenizer, written), written
        text = parse(prepared, written)[0]
        assert json.loads(text) == value and "\n" not in text
        if output := wander(prepared.new_constraint(), tokenizer, seed, written[: len(written) // 2], limit=600):
            text, _, calls = parse(prepared, output)
            assert calls or jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), output
