"""Samples one model on many data sets, whose chains share launches.

A data set's draws do not depend on the others. Its random numbers are its own, and the host's arithmetic runs
on tensors of one fixed shape, since a library may sum in another order for another shape.
"""
