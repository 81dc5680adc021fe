"""Shows a reply: the answer on stdout, and all else on stderr."""

import json
import sys

from ingle import Reply, Stream
from ingle.cli import terminal


def show(stream: Stream) -> Reply:
    answer, reasoning = terminal.Printer(sys.stdout), terminal.Printer(sys.stderr, dim=True)
    try:
        for event in stream.events():
            if event.kind == "reasoning":
                reasoning.add(event.text)
                continue
            reasoning.end_line()
            if event.tool_call:
                answer.end_line()
                answer.add(json.dumps(event.tool_call.to_dict()) + "\n")
            else:
                answer.add(event.text)
    finally:
        reasoning.end_line()
        answer.end_line()
    if stream.reply.context_full:
        terminal.note("The answer is cut short because the context is full.")
    return stream.reply


def show_stats(reply: Reply) -> None:
    usage, metrics = reply.usage, reply.metrics
    computed = usage.prompt_tokens - usage.cached_tokens
    prefill_rate = computed / metrics.prefill_time if metrics.prefill_time else 0
    terminal.note(
        f"prompt: {usage.prompt_tokens} tokens, {usage.cached_tokens} cached, {prefill_rate:.1f} tokens/s\n"
        f"answer: {usage.completion_tokens} tokens, {metrics.tokens_per_second:.1f} tokens/s, "
        f"{metrics.draft_tokens_accepted} of {metrics.draft_tokens_proposed} drafts accepted, "
        f"ended by {reply.finish_reason}\n"
        f"time: load {metrics.load_time:.2f} s, first token {metrics.time_to_first_token:.2f} s, "
        f"total {metrics.total_time:.2f} s"
    )
