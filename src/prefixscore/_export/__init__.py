"""The `export` command: a finished job as one file."""
