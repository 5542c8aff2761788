"""What the PyMC and NumPyro front ends share. Nothing here imports either library, or torch."""
