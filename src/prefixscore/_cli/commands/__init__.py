"""The commands, which `app.py` lists."""
