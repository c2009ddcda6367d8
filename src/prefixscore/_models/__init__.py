"""Networks beyond a causal language model, and the checkpoints that hold them."""
