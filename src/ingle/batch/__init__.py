"""OpenAI batch files, answered on this machine or on a Ray cluster."""
