"""Turns a request's pieces of text into events and a reply, on the reader's thread and never the engine's."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ingle.chat.parser import Parser
from ingle.engine.locks import ProcessLock
from ingle.engine.request import Choice, Piece, Request
from ingle.engine.scheduler import as_error
from ingle.errors import Error
from ingle.reply import Event, FinishReason, Logprob, Metrics, Reply, Usage


class PlainText:
    """The parser of a raw completion, and of a request that ends before it begins."""

    def push(self, text: str) -> list[Event]:
        return [Event("text", text)]

    def finish(self, truncated: bool) -> list[Event]:
        return []


@dataclass
class _Track:
    """What one choice has given so far."""

    parser: Parser = field(default_factory=PlainText)
    events: list[Event] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    logprobs_sent: int = 0


class Transcript:
    def __init__(self, request: Request, model: str) -> None:
        self.request = request
        self.events: list[Event] = []
        # The engine runs ahead of its reader. Until the reader has seen the end or called `stop`, a cancel counts.
        self.final = False
        self.cancelled = False
        self.preparation = Metrics()
        self._model = model
        self._tracks = [_Track() for _ in request.choices]
        self._pieces_read = 0
        self._lock = ProcessLock()
        self._outcome: tuple[Reply, Error | None] | None = None

    def parse_with(self, new_parser: Callable[[], Parser]) -> None:
        for track in self._tracks:
            track.parser = new_parser()

    @property
    def behind(self) -> bool:
        return self._pieces_read < len(self.request.pieces)

    def catch_up(self) -> None:
        with self._lock():
            while self.behind:
                self._pieces_read += 1
                self._read(self.request.pieces[self._pieces_read - 1])

    def outcome(self) -> tuple[Reply, Error | None]:
        """The reply of a request that is done, and the error that ended it, if one did."""
        with self._lock():
            if self._outcome is None or (self.cancelled and self._outcome[0].finish_reason != "cancelled"):
                self._outcome = self._conclude()
            return self._outcome

    def _read(self, piece: Piece) -> None:
        track = self._tracks[piece.choice]
        events = list(track.parser.push(piece.text)) if piece.text else []
        if piece.last:
            events += track.parser.finish(self.request.choices[piece.choice].truncated)
        if piece.logprob:
            track.logprobs.append(piece.logprob)
        if track.logprobs_sent < len(track.logprobs) and (events or piece.last):
            events = events or [Event("text")]
            events[0] = dataclasses.replace(events[0], logprobs=tuple(track.logprobs[track.logprobs_sent :]))
            track.logprobs_sent = len(track.logprobs)
        if piece.choice:
            events = [dataclasses.replace(event, choice=piece.choice) for event in events]
        track.events += events
        self.events += events

    def _conclude(self) -> tuple[Reply, Error | None]:
        request = self.request
        self.catch_up()
        with request.lock():  # the engine notes the last token's time just after it ends the request
            error, metrics = request.error, self._metrics()
        choices = []
        for choice in request.choices:
            reply = self._reply(choice, metrics)
            try:
                choices.append(dataclasses.replace(reply, parsed=self._parsed(choice, reply)))
            except Exception as refusal:  # the schema's own validators may raise anything
                error = error or as_error(refusal)
                choices.append(reply)
        reply = choices[0]
        if len(choices) > 1:
            usage = dataclasses.replace(reply.usage, completion_tokens=sum(len(one.token_ids) for one in choices))
            reply = dataclasses.replace(reply, usage=usage, all_choices=tuple(choices))
        if error:
            error.reply = reply
        return reply, error

    def _reply(self, choice: Choice, metrics: Metrics) -> Reply:
        request, track = self.request, self._tracks[choice.index]
        calls = [event.tool_call for event in track.events if event.tool_call]
        reason: FinishReason = "cancelled" if self.cancelled else choice.ending or "cancelled"
        return Reply(
            text="".join(event.text for event in track.events if event.kind == "text"),
            reasoning="".join(event.text for event in track.events if event.kind == "reasoning"),
            tool_calls=calls,
            token_ids=choice.tokens[len(request.prompt) :],
            logprobs=None if request.options.logprobs is None else track.logprobs,
            finish_reason="tool_calls" if calls and reason == "stop" and not choice.truncated else reason,
            context_full=choice.context_full,
            stop_string=choice.stop_string,
            usage=Usage(len(request.prompt), request.cached_tokens, choice.generated),
            metrics=metrics,
            model=self._model,
        )

    def _parsed(self, choice: Choice, reply: Reply) -> Any:
        schema = self.request.options.schema
        finished = not choice.truncated and choice.tokens[-1] in self.request.tokenizer.end_ids  # and not by a stop
        if schema is None or not finished or reply.tool_calls:
            return None
        from ingle.chat.schemas import parse_value  # imports Pydantic

        return parse_value(schema, reply.text)

    def _metrics(self) -> Metrics:
        request, choices = self.request, self.request.choices
        admitted = min(request.admitted_at or request.ended_at, request.ended_at)
        first = request.first_token_at
        last = max(choice.last_token_at or 0.0 for choice in choices)
        return self.preparation + Metrics(
            queue_time=admitted - request.submitted_at,
            prefill_time=(first or request.ended_at) - admitted,
            decode_time=last - first if first else 0.0,
            detokenize_time=request.detokenize_time,
            total_time=request.ended_at - request.created_at,
            draft_tokens_proposed=request.draft_proposed,
            draft_tokens_accepted=request.draft_accepted,
            first_tokens=int(first is not None),
            first_token_time=first - request.created_at if first else 0.0,
            later_tokens=sum(choice.later_tokens for choice in choices),
            later_token_time=sum(choice.later_time for choice in choices),
            later_token_time_squared=sum(choice.later_time_squared for choice in choices),
        )
