"""Gold, baselines and the figures of picks, for every command that has labels."""
