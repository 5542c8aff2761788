"""Refuses a traced density that depends on the signs of eigenvectors.

LAPACK's signs follow no rule, so they cannot be matched. A comparison of values could still pass by chance.
"""

import torch

from mixwell_kernels.compiler import Model, Op, ancestors
from mixwell_kernels.errors import InputError

_TRIALS = 10  # each shows a dependence with a chance of at least a half, at each point
_TOLERANCE = 1e-7


def require_any_signs(model: Model, positions: torch.Tensor) -> None:
    density = model.log_density()
    nodes = [node for node in ancestors([density]) if node.op is Op.EIGENVECTORS]
    if not nodes:
        return
    points, random = positions.to("cpu", torch.float64), torch.Generator().manual_seed(0)
    values, *vectors = model.host.evaluate_with([density, *nodes], points, {})
    for _ in range(_TRIALS):
        flipped = {
            node: x * (2 * torch.randint(2, (len(points), *x[0, ..., :1, :].shape), generator=random) - 1)
            for node, x in zip(nodes, vectors, strict=True)
        }
        (others,) = model.host.evaluate_with([density], points, flipped)
        if ((others - values).abs() > _TOLERANCE * (1 + values.abs())).any():
            place = f" ({nodes[0].source})" if len(nodes) == 1 and nodes[0].source else ""
            raise InputError(
                f"the density depends on the signs of eigh's eigenvectors{place}, which are arbitrary and "
                "jump as the parameters move. Fix them, as in V * sign(V[0]). For a square root of a "
                "covariance, use its Cholesky factor, or (V * sqrt(w)) @ V.T"
            )
