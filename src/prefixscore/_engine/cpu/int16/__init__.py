"""`--dtype int16`: linear layers that multiply in 16-bit integers."""
