"""Reading a finished job: its figures, two jobs compared, and those as text or as a page."""
