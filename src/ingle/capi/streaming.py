"""Runs one generation for the host: its callback on the calling thread, its cancel token, and how it ended."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

import ingle
from ingle.capi.encoding import encode_json, encode_text
from ingle.capi.handles import Cancel
from ingle.capi.status import Status, describe

_KINDS = {"text": 0, "reasoning": 1, "tool_call": 2}  # enum ingle_event
_CONTINUE, _STOP, _CANCEL = range(3)  # enum ingle_flow

# ctypes releases the GIL for the call, so a slow callback holds up nothing else.
_Callback = CFUNCTYPE(c_int, c_void_p, c_int, c_char_p, c_size_t, c_uint32)


class Outcome(NamedTuple):
    status: Status
    message: str
    reply: ingle.Reply | None


def generate(start: Callable[[], ingle.Stream], callback: int, user_data: int, token: Cancel) -> Outcome:
    flow = _CONTINUE
    if token.is_set:
        reply = ingle.Reply(finish_reason="cancelled")
    else:
        with start() as stream, token.watching(stream.cancel):
            try:
                if callback:
                    flow = _deliver(stream, _Callback(callback), user_data, token)
                reply = stream.reply
            except ingle.Error as error:
                return Outcome(*describe(error), error.reply)
    if flow not in (_CONTINUE, _STOP, _CANCEL):
        return Outcome(Status.INVALID_ARGUMENT, f"the callback returned {flow}, which is not an ingle_flow", reply)
    if reply.finish_reason == "cancelled":
        return Outcome(Status.CANCELLED, "the call was cancelled", reply)
    return Outcome(Status.OK, "", reply)


def _deliver(stream: ingle.Stream, callback: Callable[..., int], user_data: int, token: Cancel) -> int:
    """Returns the callback's last word, when the stream has ended or has been told to."""
    for event in stream.events():
        text = encode_json(event.tool_call.to_dict()) if event.tool_call else encode_text(event.text)
        if not text:  # it carries only log probabilities, which are in the result
            continue
        flow = _CANCEL if token.is_set else callback(user_data, _KINDS[event.kind], text, len(text), event.choice)
        if flow != _CONTINUE:
            (stream.stop if flow == _STOP else stream.cancel)()
            return flow
    return _CONTINUE
