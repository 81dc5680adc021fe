from tests.scripted import load, scripted_file

__all__ = ["load", "scripted_file"]
