"""Messages to prompts, and raw output to replies. Knows text, not tensors."""
