"""Token ids in, numbers out. Start reading at `engine.py`."""
