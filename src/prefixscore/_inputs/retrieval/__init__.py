"""A retrieval benchmark as an input: a BEIR folder, joined with a TREC run and its judgements."""
