"""PyMC models as graphs: the log density after PyTensor's own rewrites for stability, node by node.

Positions, transforms and Jacobians are therefore PyMC's. Shapes follow from the data, so a model needs
no freezing.
"""
