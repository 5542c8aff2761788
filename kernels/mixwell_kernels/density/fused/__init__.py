"""The fused path: one team computes the whole gradient at one point."""
