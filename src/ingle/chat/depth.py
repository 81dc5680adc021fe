"""Refusing schemas and grammars whose references chain too deeply.

llguidance follows references by recursion, and a long enough chain overflows the native stack and ends the process.
The limits are about half of what fits in a stack of 8 MB.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ingle.base.errors import GrammarError
from ingle.chat.data import Json
from ingle.chat.schemas import pointed_to

MAX_SCHEMA_DEPTH = 800  # levels of JSON, two for each object inside another
MAX_GRAMMAR_DEPTH = 1500  # rules and groups

_DEFINITION = re.compile(r"^[ \t]*[?!]?(\w+)(?:::_|\.\w+)?[ \t]*(?:\[.*?\])?[ \t]*:", re.MULTILINE)
_DEEPEST_GROUP = 30  # llguidance refuses more within one rule


def check_schema(schema: Json) -> None:
    weights: dict[str, int] = {}
    links: dict[str, set[str]] = {}
    targets = ["#"]
    while targets:
        if (name := targets.pop()) in links:
            continue
        weights[name], links[name] = 1, set()
        waiting: list[tuple[Any, int]] = [(pointed_to(name, schema), 1)]
        while waiting:
            node, level = waiting.pop()
            if isinstance(node, list):
                waiting += [(item, level + 1) for item in node]
            elif isinstance(node, dict):
                if isinstance(reference := node.get("$ref"), str):
                    if reference != "#" and not reference.startswith("#/"):
                        raise GrammarError(f"a $ref must point into its own schema, as '#/...', not {reference[:80]!r}")
                    links[name].add(reference)
                    weights[name] = max(weights[name], level)
                waiting += [(item, level + 1) for item in node.values()] if level > 1 else _parts(node)
        targets += links[name]
    _check("schema", weights, links, MAX_SCHEMA_DEPTH)


def _parts(target: Json) -> list[tuple[Any, int]]:
    return [(item, 2) for key, item in target.items() if key not in ("$defs", "definitions")]


def check_lark(source: str) -> None:
    _, *pieces = _DEFINITION.split(source.replace("-", "_"))  # names may be written with either
    weights: dict[str, int] = defaultdict(int)
    links: dict[str, set[str]] = defaultdict(set)
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        weights[name] += 1 + min(body.count("(") + body.count("["), _DEEPEST_GROUP)
        weights[name] += 2 * body.count("{") if "$ref" in body else 0  # an inline schema, at its worst
        links[name].update(re.findall(r"\w+", body))
    _check("grammar", weights, {name: used & weights.keys() for name, used in links.items()}, MAX_GRAMMAR_DEPTH)


def _check(what: str, weights: Mapping[str, int], links: Mapping[str, set[str]], limit: int) -> None:
    """A chain's depth is exact where there is no cycle. Everything that leads to one is taken to be in one chain."""
    order = TopologicalSorter({name: used - {name} for name, used in links.items()})
    with suppress(CycleError):
        order.prepare()
    depths: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            depths[name] = weights[name] + max((depths[used] for used in links[name] - {name}), default=0)
        order.done(*ready)
    depth = max(depths.values(), default=0) + sum(weights[name] for name in links if name not in depths)
    if depth > limit:
        raise GrammarError(f"the {what}'s references may chain {depth} levels deep, and the limit is {limit}")
