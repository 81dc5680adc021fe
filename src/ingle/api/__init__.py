"""The Python API: models, streams, jobs and sessions."""
