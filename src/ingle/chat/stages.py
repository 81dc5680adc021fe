"""Laying out a reply's constraint: reasoning is free, and a grammar begins with the answer or with a call."""

from ingle.chat.call_grammar import calls_rule
from ingle.chat.dialects import HARMONY, PYTHON_TAG, is_marker
from ingle.chat.lark import Lark, text
from ingle.chat.parser import ReplySyntax
from ingle.engine.constraints import Exit, Stage, Vocabulary

_LINE_ENDS = r"/\n{1,2}/?"
_BLANK = r"/[ \n]/?"


def markers_of(syntax: ReplySyntax) -> tuple[str, ...]:
    """The literal text that the reply's grammars contain."""
    reasoning = syntax.reasoning
    around = (reasoning.open, reasoning.close, reasoning.resume, reasoning.answer) if reasoning else ()
    return (*syntax.dialect.literals, *around)


def plan_reply(
    vocabulary: Vocabulary, syntax: ReplySyntax, answer: str | None, budget: int | None, calls_barred: bool
) -> Stage:
    """The first stage. `answer` is Lark for the text, and `calls_barred` keeps calls from opening."""
    reasoning = syntax.reasoning
    constrained = answer is not None or syntax.offer.required
    if constrained:
        after = _constrained_stage(vocabulary, syntax, answer, resumed=True)
        if not reasoning or syntax.prompt_reasoning == "closed":
            return after
    else:
        exits = _call_exits(vocabulary, syntax, calls_barred)
        if exits and syntax.text_opener:
            return _opened_stage(vocabulary, syntax, Stage(exits=exits))
        if not reasoning or not (exits or budget is not None):
            return Stage(exits=exits)
        if reasoning.resume and budget is not None:  # harmony could go on reasoning in a second message
            after = Stage(exits=(*exits, Exit(reasoning.open.removesuffix("<|message|>").encode(), None)))
        else:
            after = Stage(exits=exits)
    closing = Exit(reasoning.close.encode(), after)
    thought = Stage(exits=(closing,), may_end=not constrained, budget=budget, closing=reasoning.pad + reasoning.close)
    if syntax.prompt_reasoning == "open":
        return thought
    opening = Exit(reasoning.open.encode(), thought, anchored=True)
    if constrained:
        return _constrained_stage(vocabulary, syntax, answer, resumed=False, opening=opening)
    return Stage(exits=(opening, *exits))


def _constrained_stage(
    vocabulary: Vocabulary, syntax: ReplySyntax, answer: str | None, resumed: bool, opening: Exit | None = None
) -> Stage:
    """The answer or the calls, or else the `opening` of reasoning."""
    lark, reasoning = Lark(), syntax.reasoning
    options = _call_options(lark, syntax)
    if not syntax.offer.required:
        options.append(f"{text(reasoning.answer if reasoning else syntax.text_opener)} @answer")
    start = lark.choice(options)
    if resumed and reasoning:
        start = f"{text(reasoning.resume) or _LINE_ENDS} {start}"
    if opening:
        start += " | " + lark.terminal(f"{_BLANK} {text(opening.marker.decode())} {_LINE_ENDS}")
    grammar = vocabulary.compile(lark.grammar(start, None if syntax.offer.required else answer))
    return Stage(grammar, exits=(opening,) if opening else ())


def _opened_stage(vocabulary: Vocabulary, syntax: ReplySyntax, free_text: Stage) -> Stage:
    """The rest of the call that the prompt has opened, or else the way into free text."""
    lark = Lark()
    start = lark.choice([*_call_options(lark, syntax), text(syntax.text_opener)])
    way_out = Exit(syntax.text_opener.encode(), free_text, anchored=True)
    return Stage(vocabulary.compile(lark.grammar(start)), exits=(way_out,))


def _call_options(lark: Lark, syntax: ReplySyntax) -> list[str]:
    opened = bool(syntax.text_opener)
    return [calls_rule(lark, syntax.dialect, syntax.offer, opened=opened)] if syntax.offer.tools else []


def _call_exits(vocabulary: Vocabulary, syntax: ReplySyntax, calls_barred: bool) -> tuple[Exit, ...]:
    """Ways from free text into a call."""
    dialect = syntax.dialect
    if not (syntax.offer.tools or calls_barred):
        return ()
    calls = None
    if syntax.offer.tools:
        lark = Lark()
        calls = Stage(vocabulary.compile(lark.grammar(calls_rule(lark, dialect, syntax.offer, joined_late=True))))

    def entry(trigger: str, anchored: bool = False) -> Exit:
        before, found, _ = dialect.opening.partition(trigger)
        return Exit(trigger.encode(), calls, (before + found).encode() if found else b"", anchored)

    if dialect is HARMONY:
        return (entry("to=functions."),)
    if dialect.lead:
        first, *later = dialect.triggers
        if not is_marker(first) and len(dialect.lead) > 1:  # a word alone may be prose
            first += "".join(dialect.opening.partition(first)[2].partition(dialect.lead[1])[:2])
        return tuple(entry(trigger) for trigger in (first, *later))
    bare = (entry(dialect.opening.rpartition(" ")[0], anchored=True),) if calls else ()
    return (entry(PYTHON_TAG), *bare)
