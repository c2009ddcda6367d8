"""What a device needs: its memory, copies to and from it, and wider or opaque operations."""
