"""A report's figures as text or as a page."""
