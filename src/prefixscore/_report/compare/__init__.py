"""Two jobs over the same rows."""
