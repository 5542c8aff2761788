"""Gaussian mixtures, fitted by EM.

One engine runs all fits side by side, whether they are starts of one data set or data sets of one job.
An iteration is a sweep, which sums each component's moments over the rows, and then an update. Moments are
taken around each component's own centre, so offsets in the data cost no digits.
"""
