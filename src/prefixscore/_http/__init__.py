"""The HTTP application. It knows nothing of Ray, and `options` imports no FastAPI either."""
