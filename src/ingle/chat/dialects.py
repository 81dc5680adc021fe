"""How model families write tool calls and reasoning, as data.

A pattern is literal text with holes: «name», «arguments», «object» (JSON holding both), «id» and «index», and in the
pattern of one argument «key», «value» and «is_string». Patterns are written, and enforced, exactly. They are read with
any whitespace between their atoms.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ingle.chat.data import Json, dumps
from ingle.chat.literals import GEMMA, PYTHON, write_members

_ATOM = re.compile(r"<[^\s<>]*>?|\[[A-Z_/]+\]|[^\s<\[\]{},]+|\S")


def atoms(literal: str) -> list[str]:
    """Markers, words and punctuation."""
    return _ATOM.findall(literal)


def is_marker(atom: str) -> bool:
    return atom[0] in "<[" and len(atom) > 3


def split(pattern: str) -> list[str]:
    """Literals at even places, and the names of holes between them."""
    return re.split("«(.*?)»", pattern)


@dataclass(frozen=True)
class Dialect:
    """A turn's calls are `open`, then each `call` with `separator` between them, then `close`."""

    name: str
    call: str
    open: str = ""
    separator: str | None = ""  # None: one call in a turn
    close: str = ""
    codec: Literal["json", "tagged", "python", "gemma"] = "json"
    argument: str = ""  # the pattern of one tagged argument
    keys: tuple[str, str] = ("name", "arguments")  # of «object»
    id_marker: str = ""  # begins «id», which a model may leave out
    sign: str = ""  # text that gives away a template which writes no calls

    @cached_property
    def opening(self) -> str:
        """All that comes before the first name."""
        return self.open + split(self.spelled_call)[0]

    @cached_property
    def spelled_call(self) -> str:
        return self.call.replace("«object»", f'{{"{self.keys[0]}": "«name»", "{self.keys[1]}": «arguments»}}')

    @cached_property
    def lead(self) -> list[str]:
        """The atoms before the first hole. Empty for bare JSON."""
        return atoms(self.open + split(self.call)[0])

    @cached_property
    def triggers(self) -> list[str]:
        """The atom that opens calls, then those that do when a model leaves out what precedes them."""
        return self.lead[:1] + [atom for atom in self.lead[1:] if is_marker(atom)]

    @cached_property
    def literals(self) -> list[str]:
        patterns = (self.open, self.call, self.separator or "", self.close, self.argument, self.id_marker)
        quotes = [GEMMA.quote] if self.codec == "gemma" else []
        return [literal for pattern in patterns for literal in split(pattern)[::2]] + quotes

    def write(self, calls: Sequence[Json]) -> str:
        """Calls in the form that `read_messages` gives, as the model would write them."""
        written = [
            _fill(
                self.spelled_call,
                name=call["function"]["name"],
                arguments=self._write_arguments(call["function"]["arguments"]),
                id=self.id_marker + call["id"],
                index=str(index),
            )
            for index, call in enumerate(calls)
        ]
        return self.open + ("\n" if self.separator is None else self.separator).join(written) + self.close

    def _write_arguments(self, arguments: Json) -> str:
        if self.codec == "json":
            return dumps(arguments)
        if self.codec == "python":
            return f"({write_members(arguments, PYTHON, keywords=True)})"
        if self.codec == "gemma":
            return f"{{{write_members(arguments, GEMMA)}}}"
        return "".join(
            _fill(self.argument, key=key, value=value if text else dumps(value), is_string=dumps(text))
            for key, value in arguments.items()
            for text in [isinstance(value, str)]
        )


def _fill(pattern: str, **holes: str) -> str:
    return "".join(holes[piece] if place % 2 else piece for place, piece in enumerate(split(pattern)))


def _dsml(name: str, section: str) -> Dialect:
    return Dialect(
        name,
        '<｜DSML｜invoke name="«name»">\n«arguments»</｜DSML｜invoke>\n',
        open=f"<｜DSML｜{section}>\n",
        close=f"</｜DSML｜{section}>",
        codec="tagged",
        argument='<｜DSML｜parameter name="«key»" string="«is_string»">«value»</｜DSML｜parameter>\n',
    )


PYTHON_TAG = "<|python_tag|>"  # may precede bare JSON
HERMES = Dialect("hermes", "<tool_call>\n«object»\n</tool_call>", separator="\n")
HARMONY = Dialect(
    "harmony", "<|channel|>commentary to=functions.«name» <|constrain|>json<|message|>«arguments»", separator=None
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
    Dialect("gemma4", "<|tool_call>call:«name»«arguments»<tool_call|>", codec="gemma"),
    Dialect(
        "qwen3-coder",
        "<tool_call>\n<function=«name»>\n«arguments»</function>\n</tool_call>",
        separator="\n",
        codec="tagged",
        argument="<parameter=«key»>\n«value»\n</parameter>\n",
    ),
    Dialect(
        "seed-oss",
        "<seed:tool_call>\n<function=«name»>\n«arguments»</function>\n</seed:tool_call>",
        separator="\n",
        codec="tagged",
        argument="<parameter=«key»>«value»</parameter>\n",
    ),
    Dialect(
        "glm4.6",
        "<tool_call>«name»\n«arguments»</tool_call>",
        separator="\n",
        codec="tagged",
        argument="<arg_key>«key»</arg_key>\n<arg_value>«value»</arg_value>\n",
    ),
    Dialect(
        "glm5",
        "<tool_call>«name»«arguments»</tool_call>",
        codec="tagged",
        argument="<arg_key>«key»</arg_key><arg_value>«value»</arg_value>",
    ),
    Dialect(
        "lfm2",
        "«name»«arguments»",
        open="<|tool_call_start|>[",
        separator=", ",
        close="]<|tool_call_end|>",
        codec="python",
        sign="List of tools: ",
    ),
)


@dataclass(frozen=True)
class Reasoning:
    """A reply is `open`, reasoning, `close`, `resume`, and then calls, or `answer` and the text."""

    open: str
    close: str
    pad: str = ""  # between the reasoning and `close`
    resume: str = ""
    answer: str = ""
    wrappers: tuple[str, ...] = ()  # markers around the text, which are not part of it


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
