"""The provider for GPUs and for architectures that the native backend lacks. It needs the `llama-cpp` extra."""

from ingle.backends.llama_cpp.backend import describe, load
from ingle.backends.llama_cpp.vocabulary import plain_encoder
from ingle.backends.protocol import API_VERSION

__all__ = ["API_VERSION", "describe", "load", "plain_encoder"]
