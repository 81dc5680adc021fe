"""Learning a dialect from the calls that a template writes, by putting holes where the probes' own words stand."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ingle.chat.data import Json, dumps
from ingle.chat.dialects import Dialect, Tags, atoms, common_start, is_marker, split, units
from ingle.chat.literals import GEMMA, LOOSE_JSON, PYTHON

type WriteCalls = Callable[[list[Json]], str]  # the text of calls, without what begins and ends any turn

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key"} for key in ("key0", "key1")},
    "required": ["key0"],
}
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": f"probe{n}", "description": f"Purpose{n}", "parameters": _PARAMETERS}}
    for n in range(2)
]


def _call(number: int, value: Any, key: str = "key0") -> Json:
    function = {"name": f"probe{number}", "arguments": {key: value, "key1": f"Other{number}"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


CALLS = [_call(number, f"Value{number}") for number in range(2)]

_WRITTEN_ARGUMENTS = {
    LOOSE_JSON: r"""\{\s*["']?key0["']?\s*:\s*["']Value\d[^{}]*\}""",
    PYTHON: r"\(\s*key0\s*=[^()]*\)",
    GEMMA: r'\{key0:<\|"\|>[^{}]*\}',
}
_PROBED = {"key": r"key\d", "value": r"(?:Value|Other)\d"}
_MARKUP = "Value0<&\nRest0"


def candidates(write: WriteCalls, calls: list[Json], frame: str) -> Iterator[Dialect]:
    """Dialects that might read these calls back. `frame` is the text that marks the turn's other messages."""
    written = write(calls)
    for core, text in _with_argument_holes(written, write):
        text = re.sub(r"abcdefgh\d", "«id»", re.sub(r"probe\d", "«name»", text))
        numbers = [int(number) for number in re.findall(r"(?<![^\W_])\d(?![^\W_])", text)]
        if numbers in ([0, 1], [1, 2]):
            text = re.sub(r"(?<![^\W_])\d(?![^\W_])", "«index»", text)
        text = re.sub(r"(?<=>)[\w-]+(?=</)", "«id»", text)  # an element that the template fills by itself
        if dialect := _laid_out(replace(core, frame=frame), text, len(calls)):
            yield dialect


def _with_argument_holes(written: str, write: WriteCalls) -> Iterator[tuple[Dialect, str]]:
    """Each way of writing arguments that the text could have, and the text with holes in their place."""
    core = Dialect("learned", "")
    text, keys = written, core.keys
    for brace in re.finditer("{", written):
        with suppress(ValueError, RecursionError, StopIteration):
            value, end = json.JSONDecoder().raw_decode(written, brace.start())
            keys = (
                next(key for key, item in value.items() if item in ("probe0", "probe1")),
                next(key for key, item in value.items() if "Other" in dumps(item)),
            )
            text = text.replace(written[brace.start() : end], "«object»")
    yield replace(core, keys=keys), text
    for notation, pattern in _WRITTEN_ARGUMENTS.items():
        yield replace(core, notation=notation), re.sub(pattern, "«arguments»", written)
    if tags := _plain_tags(written):
        argument = "".join(
            _PROBED[piece] if place % 2 else r"\s*".join(["", *map(re.escape, atoms(piece)), ""])
            for place, piece in enumerate(split(tags.pattern))
        )
        yield replace(core, tags=_refined(tags, write)), re.sub(f"(?:{argument}){{2}}", "«arguments»", written)


def _plain_tags(written: str) -> Tags | None:
    """The pattern of one argument. What stands between two values is the end of one and the start of the next."""
    found = re.search(r"(.*?)key0(.+?)Value0(.+?)key1\2Other0(.*)", written, re.DOTALL)
    if not found:
        return None
    before, head, between, after = (re.sub(r"key\d", "«key»", part) for part in found.groups())
    for cut in re.finditer(r"[>\]]\s*", between):
        end, start = between[: cut.end()], between[cut.end() :]
        if start and _squeezed(before).endswith(_squeezed(start)) and _squeezed(after).startswith(_squeezed(end)):
            return Tags(f"{start}«key»{head}«value»{end}")
    return None


def _refined(tags: Tags, write: WriteCalls) -> Tags:
    """With what the template does to values that are no plain words."""
    start, head, end = re.split("«key»|«value»", tags.pattern, maxsplit=2)

    def around(value: Any, seen: str) -> tuple[str, str, str]:
        """The key is none of the tool's, so that no template can take the value's type from the schema."""
        return write([_call(0, value, "key00")]).partition("key00")[2].partition(seen)

    ours, theirs = (re.split(r"(\w+)", each) for each in (head, around(7351, "7351")[0]))
    differing = [place for place, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1]
    if len(ours) == len(theirs) and len(differing) == 1 and (place := differing[0]) % 2:
        typed_head = "".join([*ours[:place], "«type»", *ours[place + 1 :]])
        tags = Tags(f"{start}«key»{typed_head}«value»{end}", types=(ours[place], theirs[place]))
    before, found, after = around(_MARKUP, _MARKUP)
    if not found:
        tags = replace(tags, entities="&lt;" in before)
    elif opener := before.removeprefix(head):
        tags = replace(tags, cdata=(opener, after.partition(atoms(end)[0])[0]))
    if item := re.search(rf"{re.escape(start)}(\w+){re.escape(head)}$", around(["Value0"], "Value0")[0]):
        tags = replace(tags, item=item[1])
    return tags


def _laid_out(core: Dialect, text: str, count: int) -> Dialect | None:
    """Divides the text of `count` calls into what comes before, in, between and after them."""
    lead, *pieces = split(text)
    size = len(pieces) // count
    holes, last = pieces[:size:2], pieces[-1:]
    if not size or holes * count != pieces[::2] or not ("object" in holes or {"name", "arguments"} <= set(holes)):
        return None
    if core.tags and holes[-1] != "arguments":
        return None
    body = "".join(piece if place % 2 else f"«{piece}»" for place, piece in enumerate(pieces[: size - 1]))
    between, tail = pieces[size - 1], last[0]
    if holes[0] == "name" and ("name" in holes[1:] or "object" in holes):  # each call is a message with a recipient
        separator = between.removeprefix(common_start(between, tail)).removesuffix(lead) if count > 1 else None
        return replace(core, header=f"{lead}«name»", call=body.removeprefix("«name»") + tail, separator=separator)
    if count == 1:
        return replace(core, open=lead, call=body + tail, separator=None)
    closers = common_start(between, tail)
    while closers and not _ends_unit(closers, tail):
        closers = closers.removesuffix(atoms(closers)[-1]).rstrip()
    between, close = (
        between.removeprefix(common_start(between, closers)),
        tail.removeprefix(common_start(tail, closers)),
    )
    return replace(core, open=lead, call=body + closers, separator=between, close=close)


def _ends_unit(start: str, text: str) -> bool:
    """Whether the text's first markers, which `start` is, stand complete there."""
    last = atoms(start)[-1]
    if not is_marker(last):
        return last in "})" and text.removeprefix(start)[:1] != last
    return units(start) == units(text)[: len(units(start))]


def _squeezed(text: str) -> str:
    return "".join(text.split())
