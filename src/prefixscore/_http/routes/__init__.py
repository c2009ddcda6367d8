"""One module for each family of clients."""
