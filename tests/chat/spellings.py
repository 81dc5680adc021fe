"""Seeded schemas with values that fit them, and the many ways in which a model may write one value."""

import json
import re

from ingle.chat.dialects import split
from ingle.chat.literals import GEMMA, JSON, PYTHON

TEXTS = [
    "",
    "Zürich",
    "東京 🌵",
    "it's",
    'say "hi" now',
    "a/b\\c",
    "one\ntwo\n",
    "\n\tindented",
    " 12 ",
    "null",
    "\x7f\x01",
]
MARKUP = [
    "a </parameter> b",
    "</tool_call> <tool_call> x",
    "<b>x</b> & y",
    "</arg_value>.",
    "<|im_start|><think>",
    "{[(",
]
KEYS = ["path", "path_2", "limit", "größe", "First Step", "a-b"]
SCALARS = [
    ({"type": "string"}, TEXTS + MARKUP),
    ({"type": "string", "minLength": 1, "maxLength": 32}, TEXTS[1:] + MARKUP),
    ({"type": "string", "maxLength": 4}, ["", "東京 🌵", "a\nb"]),
    ({"type": "string", "pattern": r"\S"}, TEXTS[1:-1] + MARKUP),
    ({"type": "string", "pattern": r"^[A-ZÄÖÜ][a-zß-ÿ]+(/\d{1,2})?$"}, ["Zürich", "Über/12"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "string", "format": "uri"}, ["https://example.org/a?b=c%20d#e"]),
    ({"enum": ["Zürich", "Zug", "a/b", "it's", "🌵"]}, ["Zürich", "Zug", "a/b", "it's", "🌵"]),
    ({"enum": [1, 12, 2.5, None, "one"]}, [1, 12, 2.5, None, "one"]),
    ({"anyOf": [{"type": "string", "pattern": "^[a-z]{2}$"}, {"type": "null"}]}, ["nu", None]),
    ({"type": "integer"}, [0, -7, 1000]),
    ({"type": "integer", "minimum": 1, "maximum": 5000}, [1, 30, 1000, 5000]),
    ({"type": "number"}, [0.5, -3, 1e-07, 2.5e20]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 1, 0.25, 1e-05, 0.001, 5e-07]),
    ({"type": "number", "exclusiveMinimum": -90, "maximum": 90.5}, [-89.99, 90.5, -0.002, 47.0]),
    ({"type": "boolean"}, [True, False]),
]


def example(rng, depth=2):
    """A schema, and a value that fits it."""
    kind = rng.choice(["scalar"] * 4 + ["object", "array", "tuple", "map"] * (depth > 0))
    if kind == "scalar":
        schema, values = rng.choice(SCALARS)
        return schema, rng.choice(values)
    if kind == "object":
        return object_example(rng, depth)
    if kind == "tuple":
        (first, one), (second, other) = example(rng, 0), example(rng, 0)
        return {"type": "array", "prefixItems": [first, second], "minItems": 2, "maxItems": 2}, [one, other]
    schema, value = example(rng, depth - 1)
    keys = rng.sample(KEYS, rng.randrange(3))
    if kind == "array":
        return {"type": "array", "items": schema}, [value] * len(keys)
    names = rng.choice([{}, {"propertyNames": {"enum": KEYS}}, {"propertyNames": {"maxLength": 10}}])
    return {"type": "object", "additionalProperties": schema} | names, dict.fromkeys(keys, value)


def object_example(rng, depth=2):
    parts = {key: example(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 4))}
    value = {key: part[1] for key, part in parts.items() if rng.random() < 0.7}
    required = [key for key in value if rng.random() < 0.5]
    return {"type": "object", "properties": {key: part[0] for key, part in parts.items()}, "required": required}, value


class Speller:
    """Shares no code with the grammars or the readers. It takes only a dialect's patterns."""

    def __init__(self, rng, notation):
        self.rng, self.notation, self.loose = rng, notation, notation is not JSON

    def space(self):
        return self.rng.choice(["", "", " ", "\n", "\n    ", "\r\n\t"])

    def shuffled(self, members):
        return self.rng.sample(list(members.items()), len(members)) if self.loose else list(members.items())

    def string(self, text, is_key=False):
        rng = self.rng
        if self.notation is GEMMA and rng.random() < 0.7:
            return GEMMA.quote + text + GEMMA.quote
        quote = rng.choice('""\'' if self.loose else '"')
        if self.notation is PYTHON and not is_key and text in ("it's", 'say "hi" now'):
            return quote + text + quote  # as LFM2.5's template writes it

        def spelled(char):
            forms = [json.dumps(char)[1:-1], json.dumps(char, ensure_ascii=False)[1:-1]]
            if char == quote:
                return "\\" + char
            if ord(char) < 0x10000 and not (is_key and re.fullmatch("[A-Za-z0-9_.-]", char)):
                forms.append(rng.choice(["\\u%04x", "\\u%04X"]) % ord(char))
            return rng.choice(forms + ["\\/"] * (char == "/") + [char] * (self.loose and char in "\n\t"))

        return quote + "".join(map(spelled, text)) + quote

    def number(self, value):
        forms = [json.dumps(value)]
        if isinstance(value, float):
            forms += [re.sub(r"\.?0*e", "e", f"{value:e}"), f"{value:.9f}"] * (value != 0)
        elif self.loose:
            forms += [f"{value}.0"] + ["1e3"] * (value == 1000)
        return self.rng.choice(forms if value not in (2.5, 12) else forms[:1])

    def sequence(self, brackets, parts):
        last_comma = "," * bool(self.loose and parts and self.rng.random() < 0.1)
        return brackets[0] + ",".join(self.space() + part + self.space() for part in parts) + last_comma + brackets[1]

    def members(self, brackets, members, colon=":"):
        def key(name):
            return name if self.loose and (colon == "=" or self.rng.random() < 0.3) else self.string(name, is_key=True)

        parts = [key(name) + self.space() + colon + self.space() + self.value(v) for name, v in self.shuffled(members)]
        return self.sequence(brackets, parts)

    def value(self, value):
        if isinstance(value, dict):
            return self.members("{}", value)
        if isinstance(value, list):
            return self.sequence("[]", list(map(self.value, value)))
        if isinstance(value, str):
            return self.string(value)
        if value is None or isinstance(value, bool):
            return self.rng.choice([json.dumps(value), repr(value)][: 1 + self.loose])
        return self.number(value)

    def pattern(self, pattern, **holes):
        """Line breaks between markers may be doubled or left out."""
        pieces = split(pattern)
        pieces[::2] = [re.sub(r"(?<=>)\n(?=<)", lambda _: self.space(), literal) for literal in pieces[::2]]
        return "".join(holes[piece] if place % 2 else piece for place, piece in enumerate(pieces))

    def tagged(self, tags, members):
        def written(value):
            if isinstance(value, str):
                return tags.quoted(value)
            if tags.item and isinstance(value, dict | list):
                return self.tagged(
                    tags, self.shuffled(value) if isinstance(value, dict) else [(tags.item, v) for v in value]
                )
            return self.value(value)

        kinds = [tags.types[not isinstance(value, str)] for _, value in members]
        parts = zip(members, kinds, strict=True)
        return "".join(self.pattern(tags.pattern, key=key, value=written(v), type=kind) for (key, v), kind in parts)

    def calls(self, dialect, calls):
        written = []
        for index, (name, arguments) in enumerate(calls):
            if dialect.tags:
                inner = self.tagged(dialect.tags, self.shuffled(arguments))
            else:
                inner = self.members("()", arguments, "=") if self.notation is PYTHON else self.value(arguments)
            if "«object»" in dialect.call and self.rng.random() < 0.2:
                shuffled = dict(self.shuffled(arguments))
                inner = json.dumps(json.dumps(shuffled, indent=self.rng.choice([None, 2])))
            members = [f'"{dialect.keys[0]}":{self.space()}"{name}"', f'"{dialect.keys[1]}":{self.space()}{inner}']
            whole = "{" + ("," + self.space()).join(self.rng.sample(members, 2)) + self.space() + "}"
            holes = {"name": name, "arguments": inner, "object": whole, "index": str(index)}
            written.append(self.pattern(dialect.header + dialect.call, id=dialect.id_marker + "a1b2c3d4e", **holes))
        return dialect.open + (dialect.separator or "").join(written) + dialect.close
