"""The tensor graph, and the passes from graph to graph: checking, splitting scans and differentiating."""
