"""Reads a Hugging Face checkpoint folder as GGUF keys and tensors."""
