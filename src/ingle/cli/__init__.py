"""The `ingle` command."""
