"""A fast in-process runtime for GGUF language models.

Names load on first use, so that `import ingle` is quick and a program that only tokenizes loads no backend.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ingle.base.errors import (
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
    from ingle.api.job import Job
    from ingle.api.model import Model, load
    from ingle.api.session import Session
    from ingle.api.stream import Stream
    from ingle.base.log import configure_logging
    from ingle.base.options import Options
    from ingle.base.reply import Event, Logprob, Metrics, Reply, ToolCall, Usage
    from ingle.chat.template import ChatTemplate
    from ingle.loading.config import Config
    from ingle.loading.info import ModelInfo
    from ingle.loading.lifecycle import State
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
    "loading.config": ["Config"],
    "loading.info": ["ModelInfo"],
    "api.job": ["Job"],
    "loading.lifecycle": ["State"],
    "base.log": ["configure_logging"],
    "api.model": ["Model", "load"],
    "base.options": ["Options"],
    "base.reply": ["Event", "Logprob", "Metrics", "Reply", "ToolCall", "Usage"],
    "api.session": ["Session"],
    "api.stream": ["Stream"],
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
