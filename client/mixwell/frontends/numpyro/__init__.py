"""NumPyro models as graphs: JAX traces the potential energy, and each equation becomes nodes.

Positions, transforms and Jacobians are therefore NumPyro's.
"""
