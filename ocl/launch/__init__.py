"""Jobs, their supervisor, and one file for each back end."""
