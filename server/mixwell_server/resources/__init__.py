"""State that lives on the server between calls."""
