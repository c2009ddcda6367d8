"""What a job keeps in its output folder."""
