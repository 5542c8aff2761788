"""A search for modes that a sampler or a fit has missed: wide starts, climbs to peaks, and their mass."""
