"""Where input files are, and how each format becomes rows."""
