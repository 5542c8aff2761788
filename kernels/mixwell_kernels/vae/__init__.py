"""Reparameterised draws, and the evidence lower bound of a variational autoencoder."""
