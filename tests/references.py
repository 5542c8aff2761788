"""Each library's own log density and gradient, by its public interface, at a target's positions."""

import numpy as np
import torch

import mixwell as mx
from mixwell.frontends.torch.trace import constrain
from mixwell.modeling.positions import join, split
from tests.densities import by_autograd, compiled, density_of, interpreted


def torch_case(model):
    """A target, and a function from positions to the library's values and gradients."""
    data = {name: torch.as_tensor(array) for name, array in (model.data or {}).items()}

    def log_density(position):
        values, total = constrain(model.params, position)
        terms = model.log_prob(**values, **data)
        return total + sum(term.sum() for term in (terms.values() if isinstance(terms, dict) else [terms]))

    return model, lambda points: [x.numpy() for x in by_autograd(log_density, torch.from_numpy(points))]


def pymc_case(model):
    import pymc
    import pytensor
    from pytensor.compile.mode import OPT_FAST_RUN, Mode

    target = mx.from_pymc(model)

    def reference(points):
        # PyMC's full rewrites, run by Python, since its compilers take seconds for each model.
        mode = Mode("py", OPT_FAST_RUN.excluding("fusion", "inplace", "numba"))
        with model, pytensor.config.change_flags(cxx="", mode=mode), np.errstate(all="ignore"):
            free = [model.rvs_to_values[rv] for rv in model.free_RVs]
            total = pymc.pytensorf.rewrite_pregrad(model.logp())
            outputs = [total, *pytensor.grad(total, free, disconnected_inputs="ignore")]
            function = pymc.compile(free, outputs, mode=mode, on_unused_input="ignore")
            results = [function(*split(point, target.layout).values()) for point in points]
        return np.array([value for value, *_ in results]), np.stack([join(slopes) for _, *slopes in results])

    return target, reference


def numpyro_case(fn, *args, **kwargs):
    import jax
    import numpyro
    from numpyro.infer.util import potential_energy

    target = mx.from_numpyro(fn, *args, **kwargs)

    def reference(points):
        layout, seeded = target.layout, numpyro.handlers.seed(fn, 0)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            function = jax.jit(
                jax.value_and_grad(lambda q: -potential_energy(seeded, args, kwargs, split(q, layout)))
            )
            return [np.array(column) for column in zip(*map(function, points), strict=True)]

    return target, reference


def errors(case, scales, device=None):
    """For points at these distances from the start, the largest error as a share of 1 + the figure's size.

    Without a device, the graph is interpreted. Gives NaN where the library has no finite density.
    """
    target, reference = case
    density = density_of(target)
    points = np.random.default_rng(1).normal(size=(len(scales), density.dim)) * np.array(scales)[:, None]
    points = torch.from_numpy(points if density.start is None else points + density.start)
    ours = interpreted(density, points) if device is None else compiled(density, points, device)
    (values, slopes), (wanted, wanted_slopes) = (x.numpy() for x in ours), reference(points.numpy())
    with np.errstate(all="ignore"):
        value_errors = np.nan_to_num(np.abs(values - wanted) / (1 + np.abs(wanted)), nan=np.inf)
        slope_errors = np.nan_to_num(np.abs(slopes - wanted_slopes) / (1 + np.abs(wanted_slopes)), nan=np.inf)
    slope_errors = np.where(np.isfinite(wanted_slopes), slope_errors, 0).max(1)
    compared = np.isfinite(wanted) & np.isfinite(wanted_slopes).any(1)
    return np.where(
        compared,
        np.maximum(value_errors, slope_errors),
        np.where(np.isfinite(values) & ~np.isfinite(wanted), np.inf, np.nan),
    )
