"""The grammars of numbers, strings, sets and maps, against Python's own readers of them."""

import datetime
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from ingle import GrammarError, Options
from ingle.chat.format import ChatFormat
from ingle.chat.regexes import spelled_pattern
from ingle.chat.schemas import parse_value
from ingle.chat.string_formats import FORMATS
from tests.chat.samples import admits, small_tokenizer, wander

TOKENIZER = small_tokenizer(special_markers=False)


def constraint_of(schema):
    return ChatFormat(TOKENIZER, None, None).constrain_completion(Options(schema=schema))


def fits(text, schema):
    return admits(constraint_of(schema), TOKENIZER, text)


@pytest.mark.parametrize("seed", range(30))
def test_a_number_is_admitted_exactly_if_it_is_between_the_bounds(seed):
    rng = random.Random(seed)
    points = [-1000, -99.5, -9, -1, -0.25, 0, 1e-05, 0.09, 0.5, 1, 9, 10, 19.99, 90.5, 999, 12345]
    low, high = sorted(rng.sample(points, 2))
    bounds = [(rng.choice(["minimum", "exclusiveMinimum"]), low), (rng.choice(["maximum", "exclusiveMaximum"]), high)]
    schema = {"type": "number"} | dict(rng.sample(bounds, rng.choice([1, 2, 2])))
    new, validator = constraint_of(schema), jsonschema.Draft202012Validator(schema)
    for value in {round(point + step, 7) for point in points for step in (0, 1e-6, -1e-6, 0.1, -1, 1)}:
        for text in {json.dumps(value), f"{value:.8f}", f"{value:.12e}" if value else "0"}:
            assert admits(new, TOKENIZER, text) == validator.is_valid(json.loads(text)), (schema, text)
    for walk in range(5):
        assert validator.is_valid(json.loads(wander(new(), TOKENIZER, walk)))


def test_an_integer_in_an_answer_has_no_fraction():
    schema = {"type": "integer", "exclusiveMinimum": -2.5, "maximum": 10}
    admitted = [text for text in ("-3", "-2", "0", "10", "11", "3.0", "1e1") if fits(text, schema)]
    assert admitted == ["-2", "0", "10"]


READERS = {
    "date": datetime.date.fromisoformat,
    "time": lambda text: datetime.time.fromisoformat(text.upper()),
    "date-time": lambda text: datetime.datetime.fromisoformat(text.upper()),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}


@pytest.mark.parametrize("name", READERS)
def test_what_a_format_admits_is_read_by_python(name):
    new = constraint_of({"type": "string", "format": name})
    for seed in range(20):
        assert READERS[name](json.loads(wander(new(), TOKENIZER, seed))) is not None


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2000-02-29", "2024-02-29", "1999-12-31"], ["1900-02-29", "2023-02-29", "2023-04-31"]),
        ("time", ["23:59:59.25+01:00", "00:00:00Z"], ["24:00:00Z", "10:00:00"]),
        ("date-time", ["2024-01-02T03:04:05Z"], ["2024-01-02"]),
        ("duration", ["P1Y2M3DT4H5M6S", "PT0.5S", "P2W", "PT1H30S"], ["P", "PT", "1D"]),
        ("email", ["a.b+c@example.org"], ["a@", "a..b@example.org"]),
        ("hostname", ["a-b.example.org", "localhost"], ["-a.example", "a_b"]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256", "192.0.2"]),
        ("ipv6", ["::", "::1", "2001:db8::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1::"], ["1::2::3", "1:2"]),
        ("uuid", [str(uuid.UUID(int=7))], ["7"]),
        ("uri", ["https://example.org/a?b=%20#c", "urn:isbn:1", "http://[::1]:80/"], ["example", "a:b c"]),
    ],
)
def test_formats(name, good, bad):
    assert name in FORMATS
    assert [text for text in good + bad if fits(json.dumps(text), {"type": "string", "format": name})] == good


@pytest.mark.parametrize("pattern", [r"^a|b$", r"^(?:[^\W\d]|-){2,3}?$", r"\.\s", r'^["\\/]+$', r"^[^a-z]$", r"^.ü?$"])
def test_a_pattern_matches_the_same_text_in_any_spelling(pattern):
    rng = random.Random(pattern)
    new, raw = constraint_of({"type": "string", "pattern": pattern}), spelled_pattern(pattern)
    for _ in range(150):
        text = "".join(rng.choices('ab-1. "\\/ü🌵\t', k=rng.randrange(4)))
        expected = bool(re.search(pattern, text, re.ASCII))
        assert bool(re.fullmatch(raw, text)) == expected, text
        assert admits(new, TOKENIZER, json.dumps(text, ensure_ascii=rng.random() < 0.5)) == expected, text


def test_half_a_character_cannot_be_written():
    assert fits(r'"\ud83c\udf35"', {"type": "string", "maxLength": 1})
    assert not fits(r'"\ud83c"', {"type": "string"}) and not fits(r'"\udf35"', {"type": "string"})
    assert fits(r'"\u00dcber"', {"type": "string", "pattern": r"^\p{Lu}\p{Ll}+$"})


class Basket(BaseModel):
    counts: dict[Literal["a", "b"], int]
    codes: dict[Annotated[str, Field(max_length=2)], bool] = {}
    tags: set[str] = set()
    sizes: set[Literal["s", "m", "l"]] = Field(default=set(), max_length=2)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('{"counts": {"b": 1, "a": 2}, "codes": {"xy": true}, "tags": ["x", "y"], "sizes": ["l", "s"]}', True),
        ('{"counts": {"c": 1}}', False),
        ('{"counts": {"a": 1, "a": 2}}', False),
        ('{"counts": {}, "codes": {"xyz": true}}', False),
        ('{"counts": {}, "sizes": ["s", "s"]}', False),
        ('{"counts": {}, "sizes": ["s", "m", "l"]}', False),
        ('{"tags": [], "counts": {}}', False),  # properties keep the schema's order
    ],
)
def test_names_of_properties_and_sets(text, valid):
    assert fits(text, Basket) == valid
    assert not valid or parse_value(Basket, text).tags == {"x", "y"}


def test_a_repeated_item_is_never_passed_off_as_unique():
    assert fits('["x", "x"]', set[str]) and parse_value(set[str], '["x", "x"]') == {"x"}
    with pytest.raises(GrammarError, match="uniqueItems"):
        parse_value(TypeAdapter(dict[str, set[str]]).json_schema(), '{"a": ["x", "x"]}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [{"type": "integer", "minimum": 1}, {"minimum": 5}, {"minimum": 3}]}, 5, 4),
        (
            {"allOf": [{"properties": {"a": {"maxLength": 2}}}, {"properties": {"a": {"minLength": 2}}}]},
            {"a": "xy"},
            {"a": "x"},
        ),
        ({"enum": ["a", "abc"], "minLength": 2}, "abc", "a"),
        ({"anyOf": [False, {"type": "null"}]}, None, 1),
        ({"const": {"a": [1, "ü"]}}, {"a": [1, "ü"]}, {"a": [1]}),
        (
            {"type": "object", "patternProperties": {"^x": {"type": "null"}}, "additionalProperties": False},
            {"x1": None},
            {"y": None},
        ),
        ({"type": "object", "minProperties": 1}, {"a": "ü"}, {}),
        ({"type": "number", "multipleOf": 0.5}, 1.5, 1.25),
        ({"type": "string", "pattern": "(?i)^abc$"}, "ABC", "ABD"),
    ],
)
def test_combined_and_rarer_keywords(schema, good, bad):
    assert fits(json.dumps(good), schema) and not fits(json.dumps(bad), schema)


def test_an_object_may_have_hundreds_of_properties():
    value = {f"key{number}": number for number in range(900)}
    assert fits(json.dumps(value), {"properties": {key: {"type": "integer"} for key in value}, "type": "object"})
