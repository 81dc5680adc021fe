"""Raw output to events: reasoning, text and tool calls, as they arrive."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from ingle.base.reply import Event, Reply, ToolCall
from ingle.chat.calls import BARE_TRIGGERS, NOT_OFFERED, CallReader
from ingle.chat.cursor import Cursor, Markers, MismatchError, Reading
from ingle.chat.dialects import HARMONY, PYTHON_TAG, Dialect, Reasoning
from ingle.chat.tools import Offer

_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_FREE_REREADING = 1 << 16


class Parser(Protocol):
    def push(self, text: str) -> list[Event]: ...

    def finish(self, truncated: bool) -> list[Event]: ...


@dataclass(frozen=True)
class ReplySyntax:
    """What may follow one prompt."""

    dialect: Dialect
    offer: Offer
    reasoning: Reasoning | None = None
    # Whether the prompt ends inside reasoning, after it, or with the opener of the answer.
    prompt_end: Literal["none", "open", "closed", "answer"] = "none"
    verbatim: bool = False  # the text is constrained, so markers inside it are data
    text_opener: str = ""  # if there is one, the prompt has opened a call, and this turns it into text


class ReplyParser:
    """Never raises and drops only markers and the whitespace around them. Time is linear in the output."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._cursor = Cursor()
        self._reader = CallReader(self._cursor, syntax.dialect, syntax.offer.tools)
        self._events: list[Event] = []
        self._text = _Channel("text", self._events, holds_space=bool(syntax.offer.tools))
        self._reasoning = _Channel("reasoning", self._events, holds_space=True)
        self._may_call = bool(syntax.offer.tools)
        self._reread = 0
        self._steps = self._read_messages() if syntax.dialect is HARMONY else self._read_reply()

    def push(self, text: str) -> list[Event]:
        self._cursor.append(text)
        return self._advance()

    def finish(self, truncated: bool) -> list[Event]:
        """`truncated`: the model did not end the turn itself, so nothing unfinished is taken for a call."""
        self._cursor.truncated = truncated
        self._cursor.closed = True
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def _read_reply(self) -> Reading[None]:
        syntax = self._syntax
        if syntax.text_opener and not (yield from self._cursor.take(syntax.text_opener)):
            yield from self._read_calls("")
        if syntax.prompt_end == "closed":
            self._cut_text()
        yield from self._read_openers(in_reasoning=syntax.prompt_end == "open")
        yield from (self._read_verbatim() if syntax.verbatim else self._read_text())
        self._text.flush()

    def _read_openers(self, in_reasoning: bool = False) -> Reading[None]:
        """What may come before a message's text: reasoning, and a call that is addressed to a tool."""
        reasoning = self._syntax.reasoning
        while reasoning:
            marker = yield from self._take_after_space(reasoning.open, reasoning.close, reasoning.resume)
            if not (marker or in_reasoning):
                break
            if marker == reasoning.open or (in_reasoning and marker != reasoning.close):
                yield from self._read_reasoning(reasoning)
            self._cut_text()
            in_reasoning = False
            if not reasoning.resume:
                break
        yield from self._read_addressed_call()

    def _read_addressed_call(self) -> Reading[bool]:
        if not self._syntax.dialect.header:
            return False
        if call := (yield from self._attempt(self._allowed(self._reader.addressed()))):
            self._emit(call)
        return bool(call)

    def _take_after_space(self, *markers: str) -> Reading[str | None]:
        start = self._cursor.place
        if any(markers):
            yield from self._cursor.skip_space()
            if marker := (yield from self._cursor.take(*filter(None, markers))):
                return marker
        self._cursor.place = start
        return None

    def _cut_text(self) -> None:
        self._text.cut("\n" if self._syntax.verbatim else None, gap="\n")

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        self._reasoning.cut(gap="\n")
        markers = Markers(reasoning.close, *(self._syntax.dialect.triggers if self._may_call else ()))
        while marker := (yield from self._cursor.seek(markers, self._reasoning.write)):
            if marker == reasoning.close:
                self._cursor.place += len(marker)
                return
            for call in (yield from self._attempt(self._final_calls(marker), self._reasoning, marker)) or ():
                self._emit(call)

    def _final_calls(self, trigger: str) -> Reading[list[ToolCall]]:
        """Calls inside reasoning count only if they end the turn. Otherwise the model was thinking about them."""
        calls = [(yield from self._reader.first(trigger))]
        yield from self._read_rest_of_calls(calls.append)
        yield from self._cursor.skip_space()
        if not (yield from self._cursor.at_end()) or self._cursor.truncated:
            raise MismatchError
        return calls

    def _read_text(self) -> Reading[None]:
        reasoning = self._syntax.reasoning
        frame = reasoning.frame if reasoning else ()
        triggers = (*self._syntax.dialect.triggers, *BARE_TRIGGERS) if self._may_call else ()
        markers = Markers(*frame, *triggers)
        yield from self._take_after_space(reasoning.answer if reasoning else "")
        while marker := (yield from self._cursor.seek(markers, self._text.write)):
            if reasoning and marker == reasoning.resume:
                yield from self._read_openers()
            elif marker in frame:
                self._cursor.place += len(marker)
            else:
                yield from self._read_calls(marker)

    def _read_verbatim(self) -> Reading[None]:
        """Calls, or an answer in which markers are data unless they stand before or after all of it."""
        cursor, reasoning = self._cursor, self._syntax.reasoning
        frame = reasoning.frame if reasoning else ()
        while (yield from self._take_after_space(*frame)) or (yield from self._read_leading_calls()):
            pass
        markers = Markers(*frame)
        while (yield from cursor.seek(markers, self._text.write)):
            start = cursor.place
            while (yield from self._take_after_space(*frame)):
                pass
            if not (yield from cursor.at_end()):
                self._text.write(cursor.since(start))

    def _read_leading_calls(self) -> Reading[bool]:
        if not self._may_call:
            return False
        start = self._cursor.place
        yield from self._cursor.skip_space()
        trigger = yield from self._cursor.peek(self._syntax.dialect.triggers or ["{", PYTHON_TAG])
        if (trigger and (yield from self._read_calls(trigger, skip=""))) or (yield from self._read_addressed_call()):
            return True
        self._cursor.place = start
        return False

    def _read_calls(self, trigger: str, skip: str | None = None) -> Reading[bool]:
        skip = trigger if skip is None else skip
        if not trigger or trigger in self._syntax.dialect.triggers:
            if call := (yield from self._attempt(self._allowed(self._reader.first(trigger)), self._text, skip)):
                self._emit(call)
                yield from self._read_rest_of_calls(self._emit)
            return bool(call)
        calls = yield from self._attempt(self._bare_calls(), self._text, skip)
        for call in calls or ():
            self._emit(call)
        return bool(calls)

    def _bare_calls(self) -> Reading[list[ToolCall]]:
        calls = yield from self._allowed(self._reader.bare())
        if len(calls) > 1 and not self._syntax.offer.parallel:
            raise MismatchError
        yield from self._cursor.take(";")  # Llama's separator
        return calls

    def _read_rest_of_calls(self, found: Callable[[ToolCall], None]) -> Reading[None]:
        while self._syntax.offer.parallel and (call := (yield from self._attempt(self._reader.following()))):
            found(call)
        yield from self._attempt(self._reader.close())

    def _read_messages(self) -> Reading[None]:
        """Harmony: a series of messages, each with a header that names a channel or a tool."""
        triggers = ("to=functions.", *BARE_TRIGGERS) if self._may_call else ()
        markers = Markers("<|start|>", "<|channel|>", *_MESSAGE_ENDS, *triggers)
        channel = self._text
        marker: str | None = ""  # the prompt ends inside a header
        while marker is not None:
            if marker in _MESSAGE_ENDS:
                self._cursor.place += len(marker)
                channel.cut(gap="\n")
                channel, marker = self._text, ""
                continue
            if marker not in BARE_TRIGGERS:
                start = self._cursor.place
                found = yield from self._attempt(self._header(channel is self._reasoning), channel, marker)
                if isinstance(found, ToolCall):
                    self._emit(found)
                elif found == NOT_OFFERED:
                    channel = self._text
                    channel.write(self._cursor.since(start))
                elif found == "final" and self._syntax.verbatim:
                    self._text.cut("")
                    yield from self._cursor.seek(Markers(), self._text.write)
                elif found:
                    channel = self._reasoning if found == "analysis" else self._text
            elif channel is self._text:
                yield from self._read_calls(marker)
            else:
                self._cursor.place += len(marker)
                channel.write(marker)
            marker = yield from self._cursor.seek(markers, channel.write)
        self._text.flush()

    def _header(self, in_reasoning: bool) -> Reading[ToolCall | str]:
        found = yield from self._reader.harmony(needs_marker=in_reasoning)
        if isinstance(found, ToolCall) and not self._may_call:
            raise MismatchError
        return found

    def _allowed[T](self, reading: Reading[T]) -> Reading[T]:
        if not self._may_call:
            raise MismatchError
        return (yield from reading)

    def _attempt[T](self, reading: Reading[T], channel: _Channel | None = None, skip: str = "") -> Reading[T | None]:
        """On a mismatch goes back, and gives `skip` to the channel, so that a call just after it is still found.

        Going back is rationed. Past the ration, all that the attempt read is text, which keeps hostile output linear.
        """
        cursor = self._cursor
        start = cursor.place
        try:
            return (yield from reading)
        except MismatchError:
            self._reread += cursor.place - start
            if skip and self._reread > _FREE_REREADING + 8 * start:
                cursor.place = max(cursor.place, start + len(skip))
            else:
                cursor.place = start + len(skip)
            if channel:
                channel.write(cursor.since(start))
            return None

    def _emit(self, call: ToolCall) -> None:
        self._text.cut()
        self._may_call = self._syntax.offer.parallel
        self._events.append(Event("tool_call", tool_call=call))


class _Channel:
    """Text or reasoning. Trailing whitespace waits, since it is dropped if a marker follows."""

    def __init__(self, kind: Literal["text", "reasoning"], events: list[Event], holds_space: bool) -> None:
        self._kind = kind
        self._events = events
        self._holds_space = holds_space
        self._held: list[str] = []
        self._started = False
        self._after_cut = False
        self._stripped: str | None = None

    def cut(self, stripped: str | None = None, gap: str = "") -> None:
        """Marks where a marker was. Leading `stripped` characters go, and held whitespace or `gap` joins the sides."""
        self._after_cut, self._stripped = True, stripped
        self._held = ["".join(self._held) or gap] if self._started else []

    def write(self, text: str) -> None:
        if self._after_cut:
            trimmed = text.lstrip(self._stripped)
            if self._started and not any(self._held):
                self._held = [text[: len(text) - len(trimmed)][:1]]
            text = trimmed
            self._after_cut = not text
        body = text.rstrip() if self._holds_space else text
        if body:
            self._events.append(Event(self._kind, "".join(self._held) + body))
            self._held = []
            self._started = True
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def flush(self) -> None:
        if not self._after_cut and any(self._held):
            self._events.append(Event(self._kind, "".join(self._held)))


def parse_whole(syntax: ReplySyntax, output: str) -> Reply:
    parser = ReplyParser(syntax)
    events = parser.push(output) + parser.finish(truncated=False)
    calls = [event.tool_call for event in events if event.tool_call]
    return Reply(
        text="".join(event.text for event in events if event.kind == "text"),
        reasoning="".join(event.text for event in events if event.kind == "reasoning"),
        tool_calls=calls,
        finish_reason="tool_calls" if calls else "stop",
    )
