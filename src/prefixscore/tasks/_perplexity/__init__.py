"""`perplexity`: how likely a whole document is, and each of its words."""
