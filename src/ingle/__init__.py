"""A fast in-process runtime for GGUF language models.

Names load on first use, so that `import ingle` is quick and a program that only tokenizes loads no backend.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ingle.errors import (
    ContextLengthError,
    Error,
    GrammarError,
    InvalidRequestError,
    ModelFileError,
    OutOfMemoryError,
    RequestTimeoutError,
    StateError,
    TemplateError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from ingle.chat.template import ChatTemplate
    from ingle.config import Config
    from ingle.info import ModelInfo
    from ingle.job import Job
    from ingle.lifecycle import State
    from ingle.log import configure_logging
    from ingle.model import Model, load
    from ingle.options import Options
    from ingle.reply import Event, Logprob, Metrics, Reply, ToolCall, Usage
    from ingle.session import Session
    from ingle.stream import Stream
    from ingle.text.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "ChatTemplate", "Config", "ContextLengthError", "Error", "Event", "GrammarError", "InvalidRequestError", "Job",
    "Logprob", "Metrics", "Model", "ModelFileError", "ModelInfo", "Options", "OutOfMemoryError", "Reply",
    "RequestTimeoutError", "Session", "State", "StateError", "Stream", "TemplateError", "Tokenizer", "ToolCall",
    "UnsupportedModelError", "Usage", "configure_logging", "load",
]  # fmt: skip

_MODULES = {
    "chat.template": ["ChatTemplate"],
    "config": ["Config"],
    "info": ["ModelInfo"],
    "job": ["Job"],
    "lifecycle": ["State"],
    "log": ["configure_logging"],
    "model": ["Model", "load"],
    "options": ["Options"],
    "reply": ["Event", "Logprob", "Metrics", "Reply", "ToolCall", "Usage"],
    "session": ["Session"],
    "stream": ["Stream"],
    "text.tokenizer": ["Tokenizer"],
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"ingle.{module}"), name)
        raise AttributeError(f"module 'ingle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
