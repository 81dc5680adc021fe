"""Tools, from OpenAI, Anthropic or MCP dicts or from typed Python functions, and the choice among them."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ingle.base.errors import InvalidRequestError
from ingle.chat.data import Json, dumps, plain_copy
from ingle.chat.schemas import schema_of_type, without

MAX_TOOLS = 1024


@dataclass(frozen=True)
class Tool:
    function: Json  # OpenAI's `function` object, with its keys in the caller's order

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> Json:
        return self.function.get("parameters") or {"type": "object", "properties": {}}

    @property
    def strict(self) -> bool:
        return bool(self.function.get("strict"))


def read_tools(tools: Sequence[Any] | None) -> dict[str, Tool]:
    """Checked copies, by name."""
    if not isinstance(tools, list | tuple | None):
        raise InvalidRequestError(f"tools must be a list, not a {type(tools).__name__}")
    if len(tools := tools or ()) > MAX_TOOLS:
        raise InvalidRequestError(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}")
    by_name = {}
    for index, given in enumerate(plain_copy("tools", [_describe(tool) if callable(tool) else tool for tool in tools])):
        tool = _read_tool(given, f"tools[{index}]")
        if tool.name in by_name:
            raise InvalidRequestError(f"two tools are named {tool.name!r}")
        by_name[tool.name] = tool
    return by_name


@dataclass(frozen=True, eq=False)
class Offer:
    """What a reply may call. Equal offers share a compiled grammar."""

    tools: Mapping[str, Tool]
    required: bool = False
    parallel: bool = True

    @cached_property
    def _key(self) -> str:
        return dumps([self.required, self.parallel, *(tool.function for tool in self.tools.values())])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Offer) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def read_choice(tools: Mapping[str, Tool], choice: str | Mapping[str, Any], parallel: bool) -> Offer:
    if choice == "auto":
        return Offer(tools, parallel=parallel)
    if choice == "none":
        return Offer({})
    if not tools:
        raise InvalidRequestError("tool_choice asks for a call, but no tools are offered")
    if choice == "required":
        return Offer(tools, required=True, parallel=parallel)
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    if not isinstance(name, str) or name not in tools:
        raise InvalidRequestError(
            f"tool_choice must be 'auto', 'none', 'required' or name an offered tool, not {str(choice)[:200]}"
        )
    return Offer({name: tools[name]}, required=True, parallel=False)


def _read_tool(given: object, where: str) -> Tool:
    if not isinstance(given, dict) or not isinstance(fields := given.get("function", given), dict):
        raise InvalidRequestError(f"{where} must be a dict or a function")
    if (kind := given.get("type") or "function") != "function":
        raise InvalidRequestError(f"{where} has type {str(kind)[:40]!r}, and only functions are supported")
    function = {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in fields.items()
        if key != "type" and value is not None
    }
    if not isinstance(name := function.get("name"), str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise InvalidRequestError(f"{where} needs a name of 1 to 128 letters, digits and characters from _.:/-")
    if not isinstance(function.get("description", ""), str):
        raise InvalidRequestError(f"the description of tool {name!r} must be a string")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"the parameters of tool {name!r} must be the JSON Schema of an object")
    return Tool(function)


def _describe(function: Callable[..., Any]) -> Json:
    """A tool from a signature and a docstring in Google, NumPy or Sphinx style."""
    import docstring_parser

    original = getattr(function, "func", function)  # inside a partial
    name = getattr(original, "__name__", type(original).__name__)
    schema = schema_of_type(function, f"tool {name!r}")
    if schema.get("type") == "array":
        raise InvalidRequestError(f"tool {name!r} has positional-only or *args parameters, and calls use keywords")
    parameters = without(schema, "title")
    documentation = docstring_parser.parse(inspect.getdoc(original) or "")
    for parameter in documentation.params:
        if parameter.description and parameter.arg_name in parameters.get("properties", {}):
            parameters["properties"][parameter.arg_name].setdefault("description", parameter.description)
    return {"name": name, "description": (documentation.description or "").strip(), "parameters": parameters}
