"""Token paths, and the forest in which their prefixes meet. It needs no torch."""
