"""NumPyro models as graphs: JAX traces the model, and each equation becomes nodes."""
