"""Running paths through the model's own attention: forked, in padded batches, or alone."""
