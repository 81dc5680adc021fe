"""Kernel source, imported only by the compiler's process.

Kernels check no bounds: whoever lays out a call has checked every shape. Each output element is computed by one
fixed sequence of operations, whatever else is in the batch and however the work is split.
"""
