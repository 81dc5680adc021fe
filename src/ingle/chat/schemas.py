"""JSON Schemas: from Python types, into the form that a grammar enforces, and back to values."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ingle.chat.data import Json, plain_copy
from ingle.errors import GrammarError, InvalidRequestError

_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "contains")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = frozenset({"anyOf", "oneOf", "allOf", "$ref"})
_SHAPES_OBJECT = frozenset({"properties", "required", "patternProperties", "minProperties"})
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
        node.pop("discriminator", None)  # OpenAPI's hint for a `oneOf` that stands without it
        node.pop("x-guidance", None)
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


def resolve(node: Any, root: Json) -> Json:
    """The schema behind any references and single `allOf`s. `{}`, which admits anything, if there is none."""
    for _ in range(32):
        if not isinstance(node, dict):
            break
        if isinstance(reference := node.get("$ref"), str):
            target: Any = root if reference.startswith("#") else None
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        elif isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            target = parts[0]
        else:
            return node
        if not isinstance(target, dict):
            break
        node = target | {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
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
        waiting += [shared | ({key: one} if key == "type" else resolve(one, root)) for one in reversed(node[key])]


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
