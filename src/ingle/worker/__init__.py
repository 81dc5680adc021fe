"""The token worker: a process that counts and encodes text for programs in any language."""
