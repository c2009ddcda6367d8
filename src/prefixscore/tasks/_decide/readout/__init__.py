"""The heads that `fit` writes: what they read of the model, and how they answer."""
