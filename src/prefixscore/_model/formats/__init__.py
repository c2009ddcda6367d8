"""Weights that are stored in another form than plain floats."""
