"""Stan's built-in functions. Importing a file here adds its functions to `BUILTINS`."""

from mixwell.frontends.stan.library import (
    algebra,
    categorical,
    containers,
    continuous,
    decompositions,
    discrete,
    elementwise,
    glm,
    markov,
    multivariate,
    operators,
)
from mixwell.frontends.stan.library.signatures import BUILTINS

__all__ = [
    "BUILTINS",
    "algebra",
    "categorical",
    "containers",
    "continuous",
    "decompositions",
    "discrete",
    "elementwise",
    "glm",
    "markov",
    "multivariate",
    "operators",
]
