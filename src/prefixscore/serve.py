"""The Ray Serve application's builder, by a name that a config can import on any node."""

from prefixscore._cluster.serving import build

__all__ = ["build"]
