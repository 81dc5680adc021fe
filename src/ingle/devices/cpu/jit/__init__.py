"""Turns kernels written in Python into machine code.

`isa` and `library` run in the user's process and never import Numba. The other modules run only in the compiler's
child process, where the instruction set is fixed for life.
"""
