"""An HTTP server for OpenAI and Anthropic clients, as an ASGI app."""

from ingle.server.app import create_app

__all__ = ["create_app"]
