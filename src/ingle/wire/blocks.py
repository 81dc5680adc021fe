"""The shape that OpenAI's Responses and Anthropic's Messages share: a reply is a list of blocks, one open at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from ingle import Event, Reply
from ingle.wire.base import Json, Writer, replay


class BlockWriter(Writer):
    """A run of text or of reasoning is one block, and so is each tool call."""

    def __init__(self) -> None:
        self.blocks: list[Json] = []  # the closed ones, so its length is the open one's index
        self._open: list[Event] = []

    @abstractmethod
    def open_block(self, first: Event) -> Iterator[Json]: ...

    @abstractmethod
    def extend_block(self, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def close_block(self, whole: Event) -> Iterator[Json]:
        """Also appends the finished block to `blocks`."""

    @abstractmethod
    def conclude(self, reply: Reply) -> Iterator[Json]: ...

    @abstractmethod
    def document(self, reply: Reply) -> Json:
        """The whole response, once every block is closed."""

    def push(self, prompt: int, event: Event) -> Iterator[Json]:
        if event.tool_call or (self._open and self._open[0].kind != event.kind):
            yield from self._close()
        if not self._open:
            yield from self.open_block(event)
        self._open.append(event)
        yield from self.extend_block(event)

    def end(self, replies: Sequence[Reply]) -> Iterator[Json]:
        yield from self._close()
        yield from self.conclude(replies[0])

    def whole(self, reply: Reply) -> Json:
        """The unstreamed response, built by the same steps as the streamed one so that the two agree."""
        for event in replay(reply):
            list(self.push(0, event))
        list(self._close())
        return self.document(reply)

    def _close(self) -> Iterator[Json]:
        if events := self._open:
            self._open = []
            text = "".join(event.text for event in events)
            logprobs = tuple(entry for event in events for entry in event.logprobs)
            yield from self.close_block(Event(events[0].kind, text, events[0].tool_call, logprobs=logprobs))
