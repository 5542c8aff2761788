"""Builds and evaluates a client's target in this process, with no server between."""

import numpy as np
import torch

from mixwell.wire import codec
from mixwell.wire.arguments import as_array
from mixwell.wire.transport import Sender
from mixwell_kernels.compiler import gradients
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.runtime import backend_for
from mixwell_server.calls.core import Core
from mixwell_server.resources.retention import Retention
from mixwell_server.rpc.call import Call
from mixwell_server.rpc.targets import decode_target


class InlineSender(Sender):
    def __init__(self):
        self.transport = None

    def __call__(self, name, value):
        return codec.encode(as_array(name, value))


def message_of(target):
    return target._target_message(InlineSender())


def spec_of(message):
    return decode_target(Call(Core(backend_for(torch.device("cpu")), Retention()), "tester"), message)


def density_of(target):
    return spec_of(message_of(target)).build()


def compiled(density, points, device, team=32, dtype=torch.float64):
    backend = backend_for(device)
    values, slopes = FusedDensity(density, backend, team if backend.gpu else 1, dtype).evaluate(points)
    return values.cpu(), slopes.cpu().double()


def interpreted(density, points):
    """The differentiated graph's value and gradient, by torch."""
    model = density.model
    value = model.log_density()
    nodes = [value, model.violations(), *gradients(value, list(model.parameters.values()), model.host)]
    values, violations, *slopes = model.host.evaluate(nodes, points)
    return values.masked_fill(violations > 0, -np.inf), torch.cat(
        [s.reshape(len(points), -1) for s in slopes], 1
    )


def by_autograd(function, points):
    """`function` maps one flat position to a log density."""
    points = points.clone().requires_grad_()
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        values = torch.stack([function(point.clone()) for point in points])
    finally:
        torch.set_default_dtype(previous)
    slopes = torch.autograd.grad(values.sum(), points, allow_unused=True)[0] if values.requires_grad else None
    return values.detach(), torch.zeros_like(points) if slopes is None else slopes


def random_points(count, dim, seed=0):
    return torch.randn(count, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_matches(got, wanted, tolerance=1e-9):
    for ours, theirs in zip(got, wanted, strict=True):
        scale = 1 + float(theirs.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours, theirs.double(), rtol=tolerance, atol=tolerance * scale)
