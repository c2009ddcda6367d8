"""Filesystems that are reached over a network."""
