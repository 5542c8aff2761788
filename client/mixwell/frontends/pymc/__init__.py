"""PyMC models as graphs: PyTensor rewrites the log density, and each of its nodes becomes ours."""
