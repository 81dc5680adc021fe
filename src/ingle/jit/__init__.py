"""Turns kernels written in Python into machine code, and runs lists of them on threads.

`isa`, `memory`, `library`, `child`, `program` and `pool` run in the user's process and never import Numba. The other
modules run only in the compiler's child process, where the instruction set is fixed for life.
"""
