"""Variational inference: Gaussians and their mixtures, fitted to a compiled density."""
