"""Turns a graph into calls of kernels, and decides where each value lies in memory."""
