"""The endpoint with its defaults, on one CPU replica: `serve run serve.app:app`."""

from prefixscore.serve import build

app = build({"model": "HuggingFaceTB/SmolLM2-135M"})
