"""The parameters of Gaussian mixtures, which every family of kernels takes."""
