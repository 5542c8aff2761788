"""Stan programs as targets.

`source`, `parser` and `checker` make a typed program. `interpreter` runs it on known arrays and graph values
alike: on data alone for transformed data, on a graph for the density, and on draws for generated quantities.
`loops` runs all iterations of a loop at once, or as a scan.
"""
