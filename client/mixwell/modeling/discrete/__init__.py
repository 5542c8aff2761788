"""Sums discrete latents out of a graph, and adds the nodes that draw them from their exact conditional.

A front end translates the joint density, with a "latent" node for each such variable, and calls `sum_out`.
Nothing here knows the library, or needs to be told which latents go with which rows:

    scopes.py        which elements of the latents each element of a node depends on
    enumeration.py   a few settings of all latents, among which each element meets every value of its own
    tables.py        a node's values at those settings, with lookups.py for the values that repeat
    factors.py       the terms of the density, as tables over the few elements that each depends on
    elimination.py   the order in which elements are summed out, many at a time
    steps.py         the nodes of one such step: its sum, its draws and its marginals; cliques.py gathers its tables
    summation.py     all of it, from a joint graph to one that a server can run
"""
