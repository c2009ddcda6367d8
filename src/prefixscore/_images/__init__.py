"""Images: from a cell to a file, and from a file to a prompt's tokens. Pillow is optional."""
