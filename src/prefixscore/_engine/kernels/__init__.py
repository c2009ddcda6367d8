"""Attention over a forest, the output head and matrix products."""
