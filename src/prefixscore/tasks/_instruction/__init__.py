"""Instruction rows: their training samples, their loss, and a torch dataset."""
