"""The command line. Each module in `commands` adds its own commands."""
