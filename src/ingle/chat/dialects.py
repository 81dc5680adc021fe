"""How model families write tool calls and reasoning, as data.

A pattern is literal text with holes: «name», «arguments», «object» (JSON holding both), «id» and «index», and in the
pattern of one argument «key», «value» and «type». Patterns are written exactly. They are read, and may be written
under a constraint, with any white space between their atoms.
"""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ingle.chat.data import Json, dumps
from ingle.chat.literals import GEMMA, LOOSE_JSON, PYTHON, Notation, write_members, write_value

_ATOM = re.compile(r"<[^\s<>]*>?|\[[A-Z_/]+\]|[^\s<\[\]{},]+|\S")


def atoms(literal: str) -> list[str]:
    """Markers, words and punctuation."""
    return _ATOM.findall(literal)


def is_marker(atom: str) -> bool:
    return atom[0] in "<[" and len(atom) > 3


def units(literal: str) -> list[str]:
    """The text cut wherever one marker meets the next. `<|open|>think<|sep|>` is one unit of three atoms."""
    return [unit for unit in re.split(r"(?<=[>\]])\s*(?=[<\[])", literal.strip()) if unit]


def common_start(first: str, *others: str) -> str:
    """The first text, as far as the others have the same atoms."""
    end = 0
    for atom, *theirs in zip(_ATOM.finditer(first), *map(atoms, others), strict=False):
        if any(other != atom[0] for other in theirs):
            break
        end = atom.end()
    return first[:end]


def split(pattern: str) -> list[str]:
    """Literals at even places, and the names of holes between them."""
    return re.split("«(.*?)»", pattern)


def _fill(pattern: str, **holes: str) -> str:
    return "".join(holes[piece] if place % 2 else piece for place, piece in enumerate(split(pattern)))


@dataclass(frozen=True)
class Tags:
    """How one argument is written between tags. A string stands there as it is, and any other value as JSON."""

    pattern: str
    types: tuple[str, str] = ("", "")  # the «type» of a string, and one of those of other values
    cdata: tuple[str, ...] = ()  # what begins and ends a string that has markup in it
    entities: bool = False  # whether markup in a string is written as XML entities
    item: str = ""  # the key of an array's items, where arrays and objects are made of more tags

    @cached_property
    def opener(self) -> list[str]:
        return atoms(split(self.pattern)[0])

    @cached_property
    def head(self) -> list[tuple[str, list[str]]]:
        """Each hole before the value, with the atoms after it."""
        pieces = split(self._before)
        return list(zip(pieces[1::2], map(atoms, pieces[2::2]), strict=True))

    def closer(self, key: str = "") -> list[str]:
        return atoms(self._after.replace("«key»", key))

    @cached_property
    def closer_start(self) -> list[str]:
        return atoms(split(self._after)[0])

    @cached_property
    def nests(self) -> bool:
        """Whether an argument is closed by its own key."""
        return "«key»" in self._after

    @cached_property
    def lead_pad(self) -> str:
        """A line break that precedes the value, and is no part of it."""
        return "\n" * self._before.endswith("\n")

    @cached_property
    def end_pad(self) -> str:
        return "\n" * self._after.startswith("\n")

    @cached_property
    def gap(self) -> str:
        """A line break that follows the closer."""
        return "\n" * self._after.endswith("\n")

    def unpadded(self, text: str) -> str:
        return text.removeprefix(self.lead_pad).removesuffix(self.end_pad)

    def quoted(self, string: str) -> str:
        if self.cdata and re.search("[<&\n]", string):
            return string.join(self.cdata)
        return html.escape(string) if self.entities else string

    def write(self, key: str, value: object) -> str:
        if isinstance(value, str):
            written = self.quoted(value)
        elif self.item and isinstance(value, list):
            written = "".join(self.write(self.item, item) for item in value)
        elif self.item and isinstance(value, dict):
            written = "".join(self.write(*member) for member in value.items())
        else:
            written = dumps(value)
        return _fill(self.pattern, key=key, value=written, type=self.types[not isinstance(value, str)])

    @cached_property
    def _before(self) -> str:
        return self.pattern.partition("«value»")[0]

    @cached_property
    def _after(self) -> str:
        return self.pattern.partition("«value»")[2]


@dataclass(frozen=True)
class Dialect:
    """A turn's calls are `open`, then each `call` with `separator` between them, then `close`."""

    name: str
    call: str
    open: str = ""
    separator: str | None = ""  # None: one call in a turn
    close: str = ""
    notation: Notation = LOOSE_JSON  # of the arguments or, between tags, of their values
    tags: Tags | None = None
    keys: tuple[str, str] = ("name", "arguments")  # of «object»
    id_marker: str = ""  # begins «id», which a model may leave out
    header: str = ""  # where each call is a message of its own: what addresses it to the tool, ending in «name»
    frame: str = ""  # the markers of the turn's other messages, for which no trigger may be mistaken
    sign: str = ""  # text that gives away a template which writes no calls

    @cached_property
    def opening(self) -> str:
        """All that comes before the first name."""
        return self.open + split(self._spelled_call)[0]

    @cached_property
    def lead(self) -> list[str]:
        """The atoms before the first hole. Empty for bare JSON."""
        return atoms(self.open + split(self.call)[0])

    @cached_property
    def next_lead(self) -> list[str]:
        """The atoms between one call's closers and the first hole of the next."""
        return atoms((self.separator or "") + split(self.call)[0])

    @cached_property
    def closers(self) -> list[str]:
        """The atoms after a call's last hole."""
        return atoms(split(self.call)[-1])

    @cached_property
    def next_call_ends_value(self) -> bool:
        """Whether closers and a new call end a string that lacks its own closer. Two atoms may well be its text."""
        return self.separator is not None and not self.header and len(self.closers) + len(self.next_lead) > 2

    @cached_property
    def triggers(self) -> list[str]:
        """The text that opens calls, then the markers that do when a model leaves out what precedes them."""
        literal = (self.open + split(self.call)[0]).strip()
        starts = (literal[: atom.end()] for atom in _ATOM.finditer(literal))
        first = next((start for start in starts if len(start) > 1 and start not in self.frame), literal)
        later = [atom for atom in self.lead if is_marker(atom) and atom not in first and atom not in self.frame]
        return [first, *later] if first else []

    def lead_after(self, trigger: str) -> list[str]:
        """The atoms between a trigger and the first hole."""
        return self.lead[len(atoms(trigger)) if trigger == self.triggers[0] else self.lead.index(trigger) + 1 :]

    @cached_property
    def literals(self) -> list[str]:
        patterns = [self.header, self.open, self.call, self.separator or "", self.close, self.id_marker]
        patterns += [self.tags.pattern, *self.tags.cdata] if self.tags else [self.notation.quote]
        return [literal for pattern in patterns for literal in split(pattern)[::2]]

    def write(self, calls: Sequence[Json]) -> str:
        """Calls in the form that `read_messages` gives, as the model would write them."""
        written = [
            _fill(
                self.header + self._spelled_call,
                name=call["function"]["name"],
                arguments=self._write_arguments(call["function"]["arguments"]),
                id=self.id_marker + call["id"],
                index=str(index),
            )
            for index, call in enumerate(calls)
        ]
        return self.open + ("\n" if self.separator is None else self.separator).join(written) + self.close

    @cached_property
    def _spelled_call(self) -> str:
        return self.call.replace("«object»", f'{{"{self.keys[0]}": "«name»", "{self.keys[1]}": «arguments»}}')

    def _write_arguments(self, arguments: Json) -> str:
        if self.tags:
            return "".join(self.tags.write(*argument) for argument in arguments.items())
        if self.notation is PYTHON:
            return f"({write_members(arguments, PYTHON, keywords=True)})"
        return write_value(arguments, self.notation)


def _dsml(name: str, section: str) -> Dialect:
    return Dialect(
        name,
        '<｜DSML｜invoke name="«name»">\n«arguments»</｜DSML｜invoke>\n',
        open=f"<｜DSML｜{section}>\n",
        close=f"</｜DSML｜{section}>",
        tags=Tags('<｜DSML｜parameter name="«key»" string="«type»">«value»</｜DSML｜parameter>\n', ("true", "false")),
    )


PYTHON_TAG = "<|python_tag|>"  # may precede bare JSON
HERMES = Dialect("hermes", "<tool_call>\n«object»\n</tool_call>", separator="\n")
HARMONY = Dialect(
    "harmony",
    "<|channel|>commentary to=functions.«name» <|constrain|>json<|message|>«arguments»",
    separator="<|end|><|start|>assistant",
)

DIALECTS = (
    HERMES,
    HARMONY,
    Dialect("llama3", "«object»", separator=None, keys=("name", "parameters")),
    Dialect("mistral-nemo", "«object»", open="[TOOL_CALLS][", separator=", ", close="]"),
    Dialect("granite", "«object»", open="<|tool_call|>[", separator=", ", close="]"),
    Dialect("ministral", "[TOOL_CALLS]«name»[ARGS]«arguments»"),
    Dialect("mistral-small", "[TOOL_CALLS]«name»«id»[ARGS]«arguments»", id_marker="[CALL_ID]"),
    Dialect(
        "deepseek-v3.1",
        "<｜tool▁call▁begin｜>«name»<｜tool▁sep｜>«arguments»<｜tool▁call▁end｜>",
        open="<｜tool▁calls▁begin｜>",
        close="<｜tool▁calls▁end｜>",
    ),
    Dialect(
        "deepseek-r1",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>«name»\n```json\n«arguments»\n```<｜tool▁call▁end｜>",
        open="<｜tool▁calls▁begin｜>",
        separator="\n",
        close="<｜tool▁calls▁end｜>",
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    Dialect(
        "kimi-k2",
        "<|tool_call_begin|>functions.«name»:«index»<|tool_call_argument_begin|>«arguments»<|tool_call_end|>",
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
    ),
    Dialect("gemma4", "<|tool_call>call:«name»«arguments»<tool_call|>", notation=GEMMA),
    Dialect(
        "qwen3-coder",
        "<tool_call>\n<function=«name»>\n«arguments»</function>\n</tool_call>",
        separator="\n",
        tags=Tags("<parameter=«key»>\n«value»\n</parameter>\n"),
    ),
    Dialect(
        "seed-oss",
        "<seed:tool_call>\n<function=«name»>\n«arguments»</function>\n</seed:tool_call>",
        separator="\n",
        tags=Tags("<parameter=«key»>«value»</parameter>\n"),
    ),
    Dialect(
        "glm4.6",
        "<tool_call>«name»\n«arguments»</tool_call>",
        separator="\n",
        tags=Tags("<arg_key>«key»</arg_key>\n<arg_value>«value»</arg_value>\n"),
    ),
    Dialect(
        "glm5",
        "<tool_call>«name»«arguments»</tool_call>",
        tags=Tags("<arg_key>«key»</arg_key><arg_value>«value»</arg_value>"),
    ),
    Dialect(
        "lfm2",
        "«name»«arguments»",
        open="<|tool_call_start|>[",
        separator=", ",
        close="]<|tool_call_end|>",
        notation=PYTHON,
        sign="List of tools: ",
    ),
)


@dataclass(frozen=True)
class Reasoning:
    """A reply is `open`, reasoning, `close`, `resume`, and then calls, or `answer` and the text.

    Where a turn is a series of messages, `resume` begins each later one, and `answer` says that it holds text.
    """

    open: str
    close: str
    pad: str = ""  # between the reasoning and `close`
    resume: str = ""
    answer: str = ""
    wrappers: tuple[str, ...] = ()  # markers around the text, which are not part of it

    @cached_property
    def frame(self) -> tuple[str, ...]:
        """The markers that may stand around the text, longest first."""
        return tuple(
            sorted(filter(None, {self.resume, self.answer, *self.wrappers}), key=lambda each: (-len(each), each))
        )


THINK = Reasoning("<think>", "</think>", pad="\n")
ANALYSIS = Reasoning(
    "<|channel|>analysis<|message|>", "<|end|>", resume="<|start|>assistant", answer="<|channel|>final<|message|>"
)

REASONINGS = (
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>", pad="\n"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
    Reasoning("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", pad="\n", wrappers=("[END FINAL RESPONSE]",)),
    Reasoning(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    THINK,
)
