"""From one row to its training tensors. Needs a tokenizer, and no model or torch."""
