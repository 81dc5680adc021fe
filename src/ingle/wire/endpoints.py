"""Which request each path takes."""

from collections.abc import Mapping

from ingle.wire.base import Request
from ingle.wire.completions import ChatCompletion, Completion
from ingle.wire.embeddings import Embeddings
from ingle.wire.messages import CountTokens, Messages
from ingle.wire.responses import Response
from ingle.wire.tokens import Detokenize, Tokenize

ENDPOINTS: Mapping[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/embeddings": Embeddings,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
