"""A Hugging Face model as the engine drives it."""
