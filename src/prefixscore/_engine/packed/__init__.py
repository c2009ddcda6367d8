"""Sharing by packing a forest into one sequence."""
