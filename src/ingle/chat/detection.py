"""Telling a template's dialect and reasoning markers from what it writes, never from a model's name."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from ingle.chat.data import Json, dumps
from ingle.chat.dialects import DIALECTS, HARMONY, HERMES, REASONINGS, Dialect, Reasoning, atoms, is_marker
from ingle.chat.parser import ReplySyntax, parse_whole
from ingle.chat.tools import Offer, read_tools

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": f"probe{n}", "description": f"Purpose{n}", "parameters": _PARAMETERS}}
    for n in range(2)
]
CALLS: list[Json] = [
    {"id": f"abcdefgh{n}", "type": "function", "function": {"name": f"probe{n}", "arguments": {"key": f"Value{n}"}}}
    for n in range(2)
]

_MAX_TURN_CHARACTERS = 8192


def dialect_of_turns(plain: str, one: str, two: str, reasoning: Reasoning | None) -> Dialect | None:
    """From turns with the text `Answer0`, the first of `CALLS`, and both (or "" if the template cannot write both)."""
    if max(len(plain), len(one), len(two)) > _MAX_TURN_CHARACTERS:
        return None
    turn, calls = (two, CALLS) if two else (one, CALLS[:1])
    alone = _calls_alone(plain, turn, reasoning)
    fitting = [d for d in DIALECTS if (d.lead or alone.startswith("{")) and _reads_back(d, turn, calls)]
    if fitting:  # some differ only in whitespace
        return next((dialect for dialect in fitting if dialect.write(calls) in turn), fitting[0])
    return next((d for d in _variants(alone, calls) if d.lead and _reads_back(d, alone, calls)), None)


def dialect_of_markers(source: str, special_tokens: Collection[str]) -> Dialect:
    """For a template that writes no calls: the dialect with the most markers that it, or the vocabulary, has all of."""

    def evidence(dialect: Dialect) -> tuple[bool, int]:
        parts = [atom for literal in dialect.literals for atom in atoms(literal)]
        markers = [atom for atom in parts if is_marker(atom)]
        if dialect.sign and dialect.sign in source:
            return True, len(parts)
        if markers and all(marker in source for marker in markers):
            return True, sum(1 if part in source else -1 for part in parts)
        if markers and all(marker in special_tokens for marker in markers):
            return False, len(set(markers))
        return False, 0

    return max((HERMES, *(dialect for dialect in DIALECTS if dialect is not HARMONY)), key=evidence)


def reasoning_of(turn: str, source: str, special_tokens: Collection[str]) -> Reasoning | None:
    """From a turn with the reasoning `Thought0`, which many templates leave out."""
    if known := next((reasoning for reasoning in REASONINGS if reasoning.close in source), None):
        wrapped = "<response></response>" in source
        return replace(known, wrappers=("<response>", "</response>")) if wrapped else known
    before, _, after = (atoms(part) for part in turn[:_MAX_TURN_CHARACTERS].partition("Thought0"))
    if before and after and is_marker(before[-1]) and is_marker(after[0]):
        return Reasoning(before[-1], after[0])
    return next((reasoning for reasoning in REASONINGS if reasoning.close in special_tokens), None)


def _reads_back(dialect: Dialect, turn: str, calls: list[Json]) -> bool:
    read = parse_whole(ReplySyntax(dialect, Offer(read_tools(TOOLS))), turn).tool_calls
    return [(call.name, call.arguments, call.recovered_by) for call in read] == [
        (call["function"]["name"], call["function"]["arguments"], None) for call in calls
    ]


def _calls_alone(plain: str, turn: str, reasoning: Reasoning | None) -> str:
    """The turn without what begins and ends any turn."""
    for marker in (reasoning.open, reasoning.close, *reasoning.wrappers) if reasoning else ():
        plain, turn = plain.replace(marker, ""), turn.replace(marker, "")
    header, _, ending = plain.partition("Answer0")
    for atom, other in zip(atoms(header), atoms(turn), strict=False):
        if atom != other:
            break
        turn = turn.partition(atom)[2]
    for atom in atoms(turn)[::-1][: len(atoms(ending))]:
        turn = turn.rpartition(atom)[0]
    return turn.strip()


def _variants(turn: str, calls: list[Json]) -> Iterator[Dialect]:
    """Dialects made of a familiar core and whatever the template puts around it."""
    for core, spans in _cores(turn, calls):
        if len(spans) == len(calls):
            before, after = turn[: spans[0][0]], turn[spans[-1][1] :]
            separator = turn[spans[0][1] : spans[1][0]] if len(spans) > 1 else None
            yield replace(core, name="learned", open=before, separator=separator, close=after)


def _cores(turn: str, calls: list[Json]) -> Iterator[tuple[Dialect, list[tuple[int, int]]]]:
    spans: list[tuple[int, int]] = []
    keys = HERMES.keys
    for brace in re.finditer("{", turn):
        with suppress(ValueError, RecursionError, KeyError, IndexError):
            value, end = json.JSONDecoder().raw_decode(turn, brace.start())
            key_of = {dumps(item): key for key, item in value.items()}
            function = calls[len(spans)]["function"]
            keys = key_of[dumps(function["name"])], key_of[dumps(function["arguments"])]
            spans.append((brace.start(), end))
    yield Dialect("", "«object»", keys=keys), spans

    cores = [
        replace(dialect, open="", close="", call=call)
        for dialect in DIALECTS
        if dialect.codec != "json"
        for first, *_, last in [atoms(dialect.call) * 2]
        for call in (dialect.call, dialect.call.removeprefix(first).removesuffix(last).strip())
    ]
    if between := re.search(r'probe0(.{1,80}?)\{"key"', turn, re.DOTALL):
        cores.append(Dialect("", f"«name»{between[1]}«arguments»"))
    for core in cores:
        if "«name»" in core.call and "«arguments»" in core.call:
            written = [core.write([call]) for call in calls]
            yield core, [(turn.index(text), turn.index(text) + len(text)) for text in written if text in turn]
