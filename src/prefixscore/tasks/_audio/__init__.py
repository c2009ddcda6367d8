"""Audio-token rows in OmniVoice's format: their samples, its model, and its loss."""
