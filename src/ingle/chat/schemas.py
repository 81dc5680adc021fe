"""JSON Schemas: from Python types, into the form that a grammar enforces, and back to values."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ingle.chat.data import Json, plain_copy
from ingle.errors import GrammarError, InvalidRequestError

_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "contains")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = frozenset({"anyOf", "oneOf", "allOf", "$ref"})
_SHAPES_OBJECT = frozenset({"properties", "required", "patternProperties", "minProperties"})
_LARGEST_BOUND = 2**62  # llguidance counts in 64 bits
# JSON Schema makes any other format an annotation, as Pydantic's "path" and "password" are.
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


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
            return json.loads(text)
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
        if "format" in node and node["format"] not in _ENFORCED_FORMATS:
            del node["format"]
        if isinstance(node.get("items"), list):  # how draft 7 writes a tuple
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("propertyNames") == {"type": "string"}:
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


def resolve(node: Any, root: Json) -> Json:
    """The schema behind any references and single `allOf`s. `{}`, which admits anything, if there is none."""
    for _ in range(32):
        if not isinstance(node, dict):
            break
        if isinstance(reference := node.get("$ref"), str):
            target = pointed_to(reference, root)
        elif isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            target = parts[0]
        else:
            return node
        if not isinstance(target, dict):
            break
        node = _both(target, {key: value for key, value in node.items() if key not in ("$ref", "allOf")})
    return {}


def branches(node: Any, root: Json) -> Iterator[Json]:
    """The alternatives of a schema, each with at most one `type`."""
    waiting = [node]
    for _ in range(1000):  # a union may contain itself
        if not waiting:
            return
        node = resolve(waiting.pop(), root)
        key = next((key for key in ("anyOf", "oneOf", "type") if isinstance(node.get(key), list)), None)
        if key is None:
            yield node
            continue
        shared = {name: value for name, value in node.items() if name != key}
        waiting += [_both(shared, {key: one} if key == "type" else resolve(one, root)) for one in reversed(node[key])]


def _both(first: Json, second: Json) -> Json:
    """Two schemas of one value as one. Where they differ in anything but an object's members, the second holds."""
    merged = first | second
    if "properties" in merged:
        merged["properties"] = properties_of(first) | properties_of(second)
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = first["required"] + second["required"]
    return merged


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
