"""Telling a template's dialect from what it writes, never from a model's name."""

from collections.abc import Collection

from ingle.chat.data import Json
from ingle.chat.dialects import DIALECTS, HARMONY, HERMES, Dialect, Reasoning, atoms, is_marker
from ingle.chat.learning import TOOLS, WriteCalls, candidates
from ingle.chat.parser import ReplySyntax, parse_whole
from ingle.chat.tools import Offer, read_tools


def dialect_of_calls(write: WriteCalls, calls: list[Json], reasoning: Reasoning | None) -> Dialect | None:
    """The dialect that reads back the calls that the template writes, and leaves nothing over."""
    written = write(calls)

    def reads_back(dialect: Dialect) -> bool:
        reply = parse_whole(ReplySyntax(dialect, Offer(read_tools(TOOLS)), reasoning), written)
        read = [(call.name, call.arguments, call.recovered_by) for call in reply.tool_calls]
        expected = [(call["function"]["name"], call["function"]["arguments"], None) for call in calls]
        return read == expected and not reply.text.strip()

    if fitting := [dialect for dialect in DIALECTS if reads_back(dialect)]:  # some differ only in white space
        return next((dialect for dialect in fitting if dialect.write(calls) in written), fitting[0])
    frame = "\0".join((reasoning.open, reasoning.close, *reasoning.frame)) if reasoning else ""
    return next((dialect for dialect in candidates(write, calls, frame) if dialect.lead and reads_back(dialect)), None)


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
