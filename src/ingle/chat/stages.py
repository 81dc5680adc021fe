"""Laying out a reply's constraint: reasoning is free, and a grammar begins with the answer or with a call."""

import re

from ingle.chat.answers import Answer
from ingle.chat.call_grammar import CallGrammar
from ingle.chat.calls import ARGUMENT_KEYS
from ingle.chat.dialects import HARMONY, PYTHON_TAG, Dialect, atoms, is_marker
from ingle.chat.lark import Lark, text
from ingle.chat.parser import ReplySyntax
from ingle.engine.constraints import Exit, Stage, Trial, Vocabulary

_RECIPIENT = "to=functions."
_LINE_ENDS = r"/\n{1,2}/?"
_MAX_FRAME_MARKERS = 4  # in a row, around an answer or before a call

# A marker may also be mentioned, as in "the `<tool_call>` tag". A word, a bracket or a new line after it is a call.
_AFTER_MARKER = Trial(proof=re.compile(rb"\S|\n"), prose=re.compile(rb"[^\w\r\n{\[]|$"))
_UNTIL_ARGUMENTS = Trial(proof=re.compile(rb"[{(<>]"))
_UNTIL_ARGUMENTS_KEY = Trial(proof=re.compile(rf",\s*.(?:{'|'.join(ARGUMENT_KEYS)}).\s*:".encode()))


def markers_of(syntax: ReplySyntax) -> tuple[str, ...]:
    """The literal text that the reply's grammars contain."""
    reasoning = syntax.reasoning
    around = (reasoning.open, reasoning.close, *reasoning.frame) if reasoning else ()
    return (*syntax.dialect.literals, *around, *([] if syntax.dialect.lead else [PYTHON_TAG]))


def plan_reply(
    vocabulary: Vocabulary, syntax: ReplySyntax, answer: Answer | None, budget: int | None, calls_barred: bool
) -> Stage:
    """The first stage. `calls_barred` keeps calls from opening."""
    reasoning = syntax.reasoning if syntax.prompt_end != "answer" else None
    constrained = answer is not None or syntax.offer.required
    if constrained:
        after = _constrained_stage(vocabulary, syntax, answer)
        if not reasoning or syntax.prompt_end == "closed":
            return after
    else:
        exits = _call_exits(vocabulary, syntax, calls_barred)
        if exits and syntax.text_opener:
            return _opened_stage(vocabulary, syntax, Stage(exits=exits))
        if not reasoning or not (exits or budget is not None):
            return Stage(exits=exits)
        after = Stage(exits=exits)
        if reasoning.resume and budget is not None:  # the model could go on reasoning in a second message
            channel = reasoning.open.removesuffix(atoms(reasoning.open)[-1]) or reasoning.open
            after = Stage(exits=(*exits, Exit(channel.encode(), None)))
    closing = Exit(reasoning.close.encode(), after)
    thought = Stage(exits=(closing,), may_end=not constrained, budget=budget, closing=reasoning.pad + reasoning.close)
    if syntax.prompt_end == "open":
        return thought
    openers = dict.fromkeys([reasoning.open, reasoning.resume + reasoning.open])
    openings = tuple(Exit(opener.encode(), thought, anchored=True) for opener in openers)
    return _constrained_stage(vocabulary, syntax, answer, openings) if constrained else Stage(exits=(*openings, *exits))


def _constrained_stage(
    vocabulary: Vocabulary, syntax: ReplySyntax, answer: Answer | None, openings: tuple[Exit, ...] = ()
) -> Stage:
    """The answer or the calls, or else one of the `openings` of reasoning."""
    lark, reasoning = Lark(), syntax.reasoning
    space = lark.space

    def some(*markers: str) -> str:
        options = " | ".join(text(marker) for marker in markers if marker)
        return f"({space} ({options})){{0,{_MAX_FRAME_MARKERS}}}" if options else ""

    frame, wrappers = (some(*reasoning.frame), some(*reasoning.wrappers)) if reasoning else ("", "")
    if reasoning and syntax.dialect is HARMONY:  # where a call cannot follow an answer, even an empty one
        frame = f"{text(reasoning.resume)}?"
    options = []
    if syntax.offer.tools:
        calls = CallGrammar(lark, syntax.dialect, syntax.offer, ending=wrappers)
        options.append(calls.after_lead if syntax.text_opener else f"{frame} {space} {calls.whole}")
    if not syntax.offer.required:
        opener = text(syntax.text_opener)
        if reasoning and reasoning.answer and syntax.prompt_end != "answer":
            opener = f"({space} {text(reasoning.resume)})? " * bool(reasoning.resume)
            opener += f"{space} {text(reasoning.answer)}"
        elif reasoning:
            opener = f"{_LINE_ENDS * (not openings)} {wrappers}"
        options.append(f"{opener} @answer {wrappers}")
    start = lark.choice(options)
    if reasoning and openings:
        resume = f"{text(reasoning.resume)}?" if reasoning.resume else ""
        start += f" | {space} {resume} {text(reasoning.open)} {_LINE_ENDS}"
        if not reasoning.answer:  # some models say that they will not reason by closing a block that never opened
            start += f" | {space} {text(reasoning.close)} {_LINE_ENDS} {lark.choice(options)}"
    answer = None if syntax.offer.required else answer
    grammar = vocabulary.compile(lark.grammar(start, answer and answer.lark))
    return Stage(grammar, exits=openings, space_is_layout=not answer or answer.is_json)


def _opened_stage(vocabulary: Vocabulary, syntax: ReplySyntax, free_text: Stage) -> Stage:
    """The rest of the call that the prompt has opened, or else the way into free text."""
    lark = Lark()
    options = [CallGrammar(lark, syntax.dialect, syntax.offer).after_lead] if syntax.offer.tools else []
    start = lark.choice([*options, text(syntax.text_opener)])
    way_out = Exit(syntax.text_opener.encode(), free_text, anchored=True)
    return Stage(vocabulary.compile(lark.grammar(start)), exits=(way_out,), space_is_layout=True)


def _call_exits(vocabulary: Vocabulary, syntax: ReplySyntax, calls_barred: bool) -> tuple[Exit, ...]:
    """Ways from free text into a call."""
    dialect = syntax.dialect
    if not syntax.offer.tools:
        barred = [_unmistakable(dialect, trigger) for trigger in dialect.triggers] or [PYTHON_TAG]
        barred = [_RECIPIENT] if dialect is HARMONY else barred
        return tuple(Exit(marker.encode(), None) for marker in barred) if calls_barred else ()
    lark = Lark()
    grammar = lark.grammar(CallGrammar(lark, dialect, syntax.offer, hands_back=True).whole)
    calls = Stage(vocabulary.compile(grammar), space_is_layout=True)
    if dialect is HARMONY:
        recipient = _RECIPIENT.encode()
        return (
            Exit(recipient, calls, recipient, anchored=True),
            *(Exit(word + b" " + recipient, calls, recipient) for word in (b"commentary", b"assistant")),
            Exit(recipient, calls, recipient, trial=_UNTIL_ARGUMENTS),
        )
    if not dialect.lead:
        return Exit(PYTHON_TAG.encode(), calls, trial=_AFTER_MARKER), Exit(
            b"{", calls, b"{", trial=_UNTIL_ARGUMENTS_KEY
        )
    return tuple(Exit(each.encode(), calls, each.encode(), trial=_trial(dialect, each)) for each in dialect.triggers)


def _trial(dialect: Dialect, trigger: str) -> Trial:
    """A trigger that is no whole marker may be ordinary text, until the rest of the call's opening has followed."""
    if is_marker(last := atoms(trigger)[-1]) and last[-1] in ">]":
        return _AFTER_MARKER
    if rest := dialect.lead_after(trigger):
        return Trial(proof=re.compile(r"\s*".join(map(re.escape, rest)).encode()))
    return _UNTIL_ARGUMENTS


def _unmistakable(dialect: Dialect, trigger: str) -> str:
    """The trigger, with the next atom of the opening if it could be ordinary text by itself."""
    rest = dialect.lead_after(trigger)
    if _trial(dialect, trigger) is _AFTER_MARKER or not rest:
        return trigger
    return trigger + "".join(dialect.opening.partition(trigger)[2].partition(rest[0])[:2])
