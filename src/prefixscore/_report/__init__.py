"""Reading a finished job: its figures, jobs compared, and those as text or as a page."""
