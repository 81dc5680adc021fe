"""JSON Schemas: from Python types, into the form that a grammar enforces, and back to values."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ingle.base.errors import GrammarError, InvalidRequestError
from ingle.chat.data import Json, plain_copy
from ingle.chat.string_formats import FORMATS

INEXACT = "x-inexact"  # marks a merged schema that may admit more than its parts do together

_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf", "not")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = frozenset({"anyOf", "oneOf", "allOf", "$ref"})
_SHAPES_OBJECT = frozenset({"properties", "required", "patternProperties", "minProperties"})
_LARGEST_BOUND = 2**62  # llguidance counts in 64 bits
_NARROWING = frozenset(
    {"pattern", "format", "minLength", "maxLength", "properties", "required", "additionalProperties", "propertyNames"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"}
)
_UNMERGED = _NARROWING - {"properties", "required"} | {"type", "enum", "const", "anyOf", "oneOf"}
_MAX_MERGE_DEPTH = 32


def read_schema(schema: Any) -> Json:
    """A private JSON Schema from the `schema` option."""
    if isinstance(schema, Mapping):
        return dict(plain_copy("schema", schema))
    return schema_of_type(schema, "schema")


def schema_of_type(annotation: Any, what: str) -> Json:
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(annotation).json_schema()
    except Exception as error:  # evaluating annotations runs the caller's code
        raise InvalidRequestError(f"{what} cannot be described as JSON Schema: {error}") from error


def parse_value(schema: Any, text: str) -> Any:
    """A finished reply as an instance of the schema's class, or as JSON data if the schema is a dict."""
    try:
        if isinstance(schema, Mapping):
            value, root = json.loads(text), dict(schema)
            return each_part(value, root, root, _check_unique) if "uniqueItems" in repr(root) else value
        from pydantic import TypeAdapter

        return TypeAdapter(schema).validate_json(text)
    except (ValueError, RecursionError) as error:  # a class may have validators that no schema shows
        raise GrammarError(f"the reply does not fit the schema: {error}") from error


def map_schema(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy with `change` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [map_schema(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _HOLDS_SCHEMAS:
            node[key] = map_schema(value, change)
        elif key in _NAMES_SCHEMAS and isinstance(value, dict):
            node[key] = {name: map_schema(item, change) for name, item in value.items()}
    return change(node)


def without(schema: Json, *keywords: str) -> Json:
    return dict(map_schema(schema, lambda node: {key: value for key, value in node.items() if key not in keywords}))


def enforceable(schema: Json) -> Json:
    """The schema as a grammar should see it. Whatever this one admits, the original admits too.

    An object that lists its properties gets no others unless it asks for them: left open, small models invent keys.
    That is skipped where several subschemas describe one object, since each would refuse the others' keys.
    """
    merges = False

    def tidy(node: Json) -> Json:
        nonlocal merges
        parts = node.get("allOf")
        merges |= isinstance(parts, list) and len(parts) > 1
        merges |= bool(node.keys() & _COMBINERS and node.keys() & _SHAPES_OBJECT)
        if "format" in node and str(node["format"]) not in FORMATS:
            del node["format"]
        if isinstance(node.get("items"), list):  # how draft 7 writes a tuple
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("propertyNames") in ({"type": "string"}, {}):
            del node["propertyNames"]
        if "anyOf" not in node and _are_exclusive(node.get("oneOf"), schema):
            node["anyOf"] = node.pop("oneOf")
        for keys, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
            for key in keys:
                if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST_BOUND:
                    node[key] = sign * _LARGEST_BOUND
        node.pop("discriminator", None)  # OpenAPI's hint for a `oneOf` that stands without it
        for ignored in ("x-guidance", "$id"):  # so that references mean here what they mean to llguidance
            node.pop(ignored, None)
        return node

    def close(node: Json) -> Json:
        listed, required = node.get("properties"), node.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            return node
        if node.keys() & {"patternProperties", "minProperties"} or any(str(key) not in listed for key in required):
            return node
        return {"additionalProperties": False} | node

    tidied = map_schema(schema, tidy)
    return dict(tidied if merges else map_schema(tidied, close))


def _are_exclusive(options: object, root: Json) -> bool:
    """Whether the options are objects that a required property tells apart, as in a discriminated union."""
    if not isinstance(options, list) or not options:
        return False

    def tags(option: Json) -> dict[str, list[Any] | None]:
        required = option.get("required")
        if option.get("type") != "object" or not isinstance(required, list):
            return {}
        return {
            key: listed_values(resolve(value, root)) for key, value in properties_of(option).items() if key in required
        }

    tagged = [tags(resolve(option, root)) for option in options]
    for key in tagged[0]:
        if all(each.get(key) for each in tagged):
            values = [json.dumps(value) for each in tagged for value in each[key] or ()]
            if len(set(values)) == len(values):
                return True
    return False


def properties_of(node: Json) -> Json:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def pointed_to(reference: str, root: Json) -> Any:
    """What a `$ref` names, or None."""
    target: Any = root if reference.startswith("#") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def resolve(node: Any, root: Json, depth: int = 0) -> Json:
    """The schema with its reference and its `allOf` merged in. `{}`, which admits anything, if there is none."""
    if not isinstance(node, dict) or depth > _MAX_MERGE_DEPTH:
        return {} if node in (True, None) else {INEXACT: True}
    parts = [pointed_to(reference, root)] if isinstance(reference := node.get("$ref"), str) else []
    parts += node["allOf"] if isinstance(node.get("allOf"), list) else []
    if not parts:
        return node
    merged: Json = {}
    for part in parts:  # several parts count for more, which bounds the work on a schema that multiplies itself
        merged = _both(merged, resolve(part, root, depth + (1 if len(parts) == 1 else 4 + len(parts))))
    return _both(merged, {key: value for key, value in node.items() if key not in ("$ref", "allOf")})


def branches(node: Any, root: Json) -> Iterator[Json]:
    """The alternatives of a schema, each with at most one `type`."""
    waiting = [node] if node is not False else []
    for _ in range(1000):  # a union may contain itself
        if not waiting:
            return
        node = resolve(waiting.pop(), root)
        key = next((key for key in ("anyOf", "oneOf", "type") if isinstance(node.get(key), list)), None)
        if key is None:
            narrowed = listed_values(node) is not None and node.keys() & _NARROWING
            yield node | {INEXACT: True} if narrowed else node
            continue
        shared = {name: value for name, value in node.items() if name != key}
        options = [{key: one} if key == "type" else resolve(one, root) for one in node[key] if one is not False]
        waiting += [_both(shared, option) for option in reversed(options)]
    yield {INEXACT: True}


def _both(first: Json, second: Json) -> Json:
    """Two schemas of one value as one. Where they cannot be merged the second holds, and the result is `INEXACT`."""
    merged = first | second
    if "properties" in merged:
        ours, theirs = properties_of(first), properties_of(second)
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if theirs.get(key, ours[key]) != ours[key]}
        merged["properties"] = ours | theirs | shared
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = first["required"] + second["required"]
    clashes = any(first[key] != second[key] for key in first.keys() & second.keys() & _UNMERGED)
    for one, other in ((first, second), (second, first)):
        closed = one.get("additionalProperties", True) is not True
        clashes |= closed and not properties_of(other).keys() <= properties_of(one).keys()
        clashes |= ("items" in one and "prefixItems" in other) or ("const" in one and "enum" in other)
    return merged | {INEXACT: True} if clashes else merged


def part_of(options: Iterable[Json], place: str | int) -> Json:
    """The schema of an object's member or an array's item, under any of these alternatives."""
    parts = []
    for option in options:
        if isinstance(place, str) and option.get("type", "object") == "object":
            parts.append(properties_of(option).get(place, option.get("additionalProperties", True)))
        elif isinstance(place, int) and option.get("type", "array") == "array":
            first = option.get("prefixItems")
            parts.append(first[place] if isinstance(first, list) and place < len(first) else option.get("items", True))
    return {"anyOf": [part for part in parts if part is not False] or [True]}


def each_part(value: Any, schema: Any, root: Json, change: Callable[[Any, list[Json]], Any]) -> Any:
    """A copy of the value with `change` applied to each array and float, given the alternatives of its schema."""
    if not isinstance(value, dict | list | float):
        return value
    options = list(branches(schema, root))
    if isinstance(value, dict):
        return {key: each_part(item, part_of(options, key), root, change) for key, item in value.items()}
    if isinstance(value, list):
        value = [each_part(item, part_of(options, place), root, change) for place, item in enumerate(value)]
    return change(value, options)


def with_integers(value: Any, root: Json) -> Any:
    """The value with 3 for 3.0 wherever the schema asks for an integer."""

    def whole(part: Any, options: list[Json]) -> Any:
        if not isinstance(part, float) or not part.is_integer():
            return part
        kinds = {str(option.get("type")) for option in options}
        kinds |= {json_type(listed) for option in options for listed in listed_values(option) or () if listed == part}
        return int(part) if "integer" in kinds and "number" not in kinds else part

    return each_part(value, root, root, whole)


def _check_unique(part: Any, options: list[Json]) -> Any:
    arrays = [option for option in options if option.get("type", "array") == "array"]
    must_differ = isinstance(part, list) and arrays and all(option.get("uniqueItems") for option in arrays)
    if must_differ and len({json.dumps(item, sort_keys=True) for item in part}) < len(part):
        raise ValueError("an array with uniqueItems repeats an item")
    return part


def schema_of_value(value: list[Any] | Json) -> Json:
    """The schema that admits only this array or object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}


def json_type(value: object) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def listed_values(branch: Json) -> list[Any] | None:
    """The values of a `const` or `enum` that its `type` admits."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    return [value for value in values if has_type(value, branch.get("type"))]


def has_type(value: object, kind: object) -> bool:
    return kind in (None, json_type(value)) or (kind == "number" and json_type(value) == "integer")
