"""The loops that give a sampler its gradients, one for each path of a density."""
