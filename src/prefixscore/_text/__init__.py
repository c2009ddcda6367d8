"""From text to token paths: the scoring rule, templates and chat prompts."""
