"""How a question is put to the model: examples, letters, orders and baselines."""
