"""The CPU: lowering a graph to kernels, compiling them, and the threads that run them."""
