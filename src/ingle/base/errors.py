"""Every error that ingle raises on purpose. A `code` never changes once released."""

from typing import Any, ClassVar


class Error(Exception):
    """Base of all ingle errors. One raised in mid-generation carries the partial `Reply` as `reply`."""

    code: ClassVar[str] = "error"
    reply: Any = None


class InvalidRequestError(Error, ValueError):
    """An argument, option or message is wrong."""

    code = "invalid_request"


class ContextLengthError(InvalidRequestError):
    """The input has more tokens than the context holds."""

    code = "context_length_exceeded"


class ModelFileError(Error):
    """A model or session file is missing, damaged or not what its name says."""

    code = "model_file"


class UnsupportedModelError(Error):
    """The file is sound, but needs something that this installation cannot do."""

    code = "unsupported_model"


class StateError(Error):
    """The model, session or stream is not in a state that allows the call."""

    code = "invalid_state"


class TemplateError(Error):
    """The chat template is missing, broken, or refuses the conversation."""

    code = "template"


class GrammarError(Error):
    """A schema, regex or grammar cannot be enforced."""

    code = "grammar"


class OutOfMemoryError(Error):
    """The weights or the requested context do not fit in memory."""

    code = "out_of_memory"


class RequestTimeoutError(Error, TimeoutError):
    """The request ran past its `timeout`."""

    code = "timeout"
