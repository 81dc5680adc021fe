"""Learning how a template marks reasoning and, where a turn is a series of messages, its answer."""

import re
from collections.abc import Collection
from dataclasses import replace

from ingle.chat.dialects import REASONINGS, THINK, Reasoning, atoms, common_start, is_marker, units


def reasoning_of(source: str, prompt: str, plain: str, reasoned: str, called: str) -> Reasoning | None:
    """From what follows a question: the generation prompt, and turns with `Answer0`, with `Thought0` too, or a call.

    Many templates leave reasoning out of a turn, and are then known by the markers in their source.
    """
    known = next((reasoning for reasoning in REASONINGS if reasoning.close in source), None)
    if "Thought0" in reasoned and not (known and known.close in reasoned):
        known = _learned(plain, reasoned, called or prompt) or known
    if known and "<response></response>" in source:
        return replace(known, wrappers=("<response>", "</response>"))
    opened = re.search(r"<([^\s<>/]+)>\s*$", prompt)
    if not known and opened and (close := f"</{opened[1]}>") in source and close not in plain.partition("Answer0")[2]:
        return Reasoning(f"<{opened[1]}>", close)
    return known


def likely_reasoning(special_tokens: Collection[str]) -> Reasoning:
    """The markers that are read, though never asked for, from a model whose template has no reasoning."""
    return next((reasoning for reasoning in REASONINGS if reasoning.close in special_tokens), THINK)


def calls_alone(plain: str, turn: str, reasoning: Reasoning | None, end_of_turn: str) -> str:
    """A turn of calls without what begins and ends any turn."""
    header, _, ending = plain.partition("Answer0")
    if reasoning and reasoning.answer:
        turn = turn.removeprefix(common_start(header.partition(reasoning.open)[0].partition(reasoning.answer)[0], turn))
        frame = "|".join(map(re.escape, (reasoning.open, reasoning.close, *reasoning.frame)))
        turn = turn.rpartition(atoms(turn)[-1])[0] if atoms(turn) else ""
        return re.sub(rf"^(?:\s*(?:{frame}))+|(?:(?:{frame})\s*)+$", "", turn).strip()
    for marker in (reasoning.open, reasoning.close, *reasoning.wrappers) if reasoning else ():
        header, ending, turn = (part.replace(marker, "") for part in (header, ending, turn))
    turn = turn.removeprefix(common_start(header, turn))
    calls, last_value, tail = turn.rpartition("Other")
    tail, whole_tail = tail.rstrip(), tail.rstrip()
    for atom in reversed(atoms(ending)):
        if not tail.endswith(atom):
            break
        tail = tail.removesuffix(atom).rstrip()
    if end := (units(ending) or [end_of_turn])[0]:
        tail = tail.partition(end)[0]
    if tail == whole_tail and atoms(ending) and atoms(tail) and is_marker(last := atoms(tail)[-1]):
        tail = tail.removesuffix(last)  # calls have an end token of their own
    return (calls + last_value + tail).strip()


def _learned(plain: str, reasoned: str, other: str) -> Reasoning | None:
    before, _, rest = reasoned.partition("Thought0")
    between, found, _ = rest.partition("Answer0")
    plain_before, _, ending = plain.partition("Answer0")
    if not (found and atoms(before) and atoms(between) and is_marker(atoms(between)[0])):
        return None
    header = common_start(before, plain_before, other)
    opener = before.removeprefix(header).strip()
    if opener:  # the answer's own opener stands where this one would
        answer = plain_before.removeprefix(common_start(plain_before, header)).strip()
        answer = answer if between.strip().removesuffix(answer) and between.strip().endswith(answer) else ""
        close, *resume = units(between.strip().removesuffix(answer))
    else:  # every turn has a block of reasoning, if only an empty one
        close, *later = units(between)
        answer, resume = "".join(later), []
        opener = units(before)[-1] if len(atoms(close)) > 1 else atoms(before)[-1]
    if not any(map(is_marker, atoms(opener))):
        return None
    if not answer:
        return Reasoning(_from_marker(opener), close, wrappers=tuple(resume))
    # The last marker of a turn is the end token, which no reader sees.
    wrappers = dict.fromkeys([close, *units(ending)[:-1]])
    return Reasoning(opener, close, resume="".join(resume), answer=answer, wrappers=tuple(wrappers))


def _from_marker(opener: str) -> str:
    """Without any words of the turn's header that precede the marker."""
    return opener[opener.index(next(filter(is_marker, atoms(opener)))) :]
