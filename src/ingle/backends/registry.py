"""Finds the backend that a name stands for, and the one that can run a file."""

import importlib
from typing import cast

from ingle.backends.protocol import API_VERSION, Description, Provider, Settings
from ingle.base.errors import InvalidRequestError, UnsupportedModelError
from ingle.gguf.reader import ModelFile
from ingle.text.encoders import check_known
from ingle.text.tokenizer import Tokenizer

ENTRY_POINT_GROUP = "ingle.backends"
_BUILT_IN = {"native": "ingle.backends.native", "llama.cpp": "ingle.backends.llama_cpp"}  # in order of preference


def choose(name: str, file: ModelFile, settings: Settings) -> tuple[str, Provider, Description]:
    """The named backend, or for "auto" the first built-in one that can run and tokenize for the file."""
    if name != "auto":
        provider = find(name)
        return name, provider, provider.describe(file, settings)
    refusals = []
    for candidate in _BUILT_IN:
        try:
            choice = choose(candidate, file, settings)
            if not hasattr(choice[1], "plain_encoder"):
                check_known(file.metadata)
            return choice
        except UnsupportedModelError as refusal:
            refusals.append(str(refusal))
    raise UnsupportedModelError("; ".join(refusals))


def find(name: str) -> Provider:
    if name in _BUILT_IN:
        return cast(Provider, importlib.import_module(_BUILT_IN[name]))
    from importlib.metadata import entry_points  # slow to import and to scan

    registered = entry_points(group=ENTRY_POINT_GROUP)
    if name not in registered.names:
        known = ", ".join(["auto", *_BUILT_IN, *sorted(registered.names)])
        raise InvalidRequestError(f"backend must be one of {known}, not {name!r}")
    try:
        provider = registered[name].load()
    except Exception as error:
        raise UnsupportedModelError(f"the backend {name!r} is installed but cannot be imported: {error}") from error
    version = getattr(provider, "API_VERSION", None)
    if version != API_VERSION:
        raise UnsupportedModelError(
            f"the backend {name!r} has API_VERSION {version!r}, and this release of ingle needs {API_VERSION}"
        )
    return cast(Provider, provider)


def load_tokenizer(provider: Provider, file: ModelFile) -> Tokenizer:
    """Our tokenizer; for a vocabulary that it does not know, with the provider's optional `plain_encoder` inside."""
    try:
        return Tokenizer.from_metadata(file.metadata)
    except UnsupportedModelError as refusal:
        if not hasattr(provider, "plain_encoder"):
            from ingle.backends.llama_cpp.library import INSTALL

            raise UnsupportedModelError(
                f'{refusal}; backend="llama.cpp" knows more vocabularies, and needs {INSTALL}'
            ) from refusal
        return Tokenizer.from_metadata(file.metadata, encode_plain=provider.plain_encoder(file))
