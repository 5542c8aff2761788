"""Variational inference: Gaussians and their mixtures, fitted to a compiled density.

The ELBO is maximised on fixed draws, not by stochastic gradients. A GPU evaluates hundreds of points in the
time of one, and a deterministic objective allows a line search and a test of convergence, so there is no
learning rate. The density runs on the device, and the optimiser's small matrices stay on the host.
"""
