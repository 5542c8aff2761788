"""Users' table files to numbers."""
