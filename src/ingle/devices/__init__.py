"""What runs a graph. Tensor types are described here once, for every device."""
