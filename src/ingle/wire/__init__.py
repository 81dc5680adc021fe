"""The OpenAI and Anthropic formats, translated to and from the public API. Knows JSON, not HTTP or files."""
