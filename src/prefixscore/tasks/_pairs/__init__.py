"""Preference pairs: their layouts, and the task that scores them."""
