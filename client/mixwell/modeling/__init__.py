"""Targets, the graph that states a model, and the toolkit with which front ends build that graph.

Nothing here imports a front end or a modelling library.
"""
