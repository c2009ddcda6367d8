"""Which way of running is fastest and still right for a model."""
