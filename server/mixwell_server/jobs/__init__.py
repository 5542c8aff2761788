"""Work that runs in the background. Only `kinds/` knows what the work is."""
