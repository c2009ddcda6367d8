"""What the application reports about itself."""

from prefixscore._engine.trie.fans import Stats


class Metrics:
    """Records nothing. Under Ray Serve, a subclass hands the numbers to Prometheus."""

    def call_ended(self, route: str, status: int, seconds: float) -> None:
        """A call on a model was answered, refused or abandoned."""

    def batch_ended(self, model: str, rows: int, tokens: Stats) -> None:
        """So many prompts or states went through the model together."""
