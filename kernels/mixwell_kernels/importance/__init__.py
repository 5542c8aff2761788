"""Self-normalised importance sampling."""
