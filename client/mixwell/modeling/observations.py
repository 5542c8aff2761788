"""Names the observation that a library's check refuses, with its value and the rule that it breaks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.positions import Array
from mixwell.modeling.tensors import inputs_of
from mixwell.v1 import graph_pb2

_RULES = {
    "positive numbers": "lognormal gamma inversegamma invgamma weibull wald chi2",
    "numbers from 0 up": "exponential halfnormal halfcauchy halfstudentt",
    "numbers between 0 and 1": "beta betaproportion kumaraswamy logitnormal",
    "0 and 1": "bernoulli",
    "whole numbers from 0 up": "poisson gammapoisson negbinomial negativebinomial negativebinomial2",
    "whole numbers from 0 to the number of trials": "binomial betabinomial",
    "whole numbers from 0 to one less than the number of classes": "categorical orderedlogistic",
}
_RULE_OF = {family: rule for rule, families in _RULES.items() for family in families.split()}


@dataclass(frozen=True)
class Observations:
    name: str
    values: Array
    distribution: str  # the library's name for it

    def failed_check(self, condition: Value) -> str | None:
        """A name for `condition`, if the data alone make it fail at some observation."""
        if (holds := _of_data(condition)) is None or holds.shape != self.values.shape or holds.all():
            return None
        return self._named_check(holds)

    def require_no_negative_count(self, graph: Graph) -> None:
        """PyMC's own check of that may lie in a branch of the density, where it cannot be told apart."""
        if self.distribution in ("Poisson", "NegBinomial") and (negative := np.less(self.values, 0)).any():
            graph.require(self._named_check(~negative), graph.value(~negative))

    def _named_check(self, holds: NDArray[np.bool_]) -> str:
        first, *others = np.argwhere(~holds).tolist()
        family = self.distribution.removesuffix("Probs").removesuffix("Logits")
        rule = _RULE_OF.get(family.lower())
        cell = f"{self.name}{first or ''} = {self.values[tuple(first)]:.12g}".replace("= nan", "= NaN")
        cell += f" (and {len(others):,} more)" * bool(others)
        return f"the check that {cell} is in the support of {family}" + (f" ({rule})" if rule else "")


def fails_on_data(graph: Graph) -> bool:
    """Whether the data alone plainly fail one of the graph's requirements."""
    message = graph._message
    nodes = [term.node for term in message.terms if term.role == graph_pb2.TERM_ROLE_REQUIREMENT]
    checks = (_of_data(Value(graph, node, tuple(message.nodes[node].shape))) for node in nodes)
    return any(holds is not None and not holds.all() for holds in checks)


def _of_data(condition: Value) -> NDArray[np.bool_] | None:
    node = condition.graph.definition(condition)
    if node.op == "data":
        return condition.graph._data[node.name] != 0
    if node.op not in ("logical_not", "broadcast") or (inner := _of_data(inputs_of(condition)[0])) is None:
        return None
    return ~inner if node.op == "logical_not" else np.broadcast_to(inner, condition.shape)
