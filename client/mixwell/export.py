"""Draws for other libraries: ArviZ and matplotlib."""

import importlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import PreconditionError, emit
from mixwell.version import __version__

_PLOTTED_CHAINS = 4


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PreconditionError(
            f"this needs {module.partition('.')[0]}; install it, or Mixwell's `{extra}` extra ({error})"
        ) from error


def element_labels(name: str, shape: tuple[int, ...]) -> Iterator[str]:
    """In row-major order: "beta[0, 1]"."""
    return (f"{name}{list(index)}" if shape else name for index in np.ndindex(*shape))


def to_arviz(groups: Mapping[str, Mapping[str, NDArray[Any]]], attributes: dict[str, str]) -> Any:
    """Builds the data sets itself, because `from_dict` means different things in ArviZ 0.x and 1.x."""
    arviz, xarray = import_extra("arviz", "arviz"), import_extra("xarray", "arviz")
    attributes = attributes | {"inference_library": "mixwell", "inference_library_version": __version__}
    datasets = {}
    for group, arrays in groups.items():
        if clashes := sorted({"chain", "draw"} & set(arrays)):
            emit(
                [
                    f"ArviZ keeps {name!r} for an axis, so that variable is called '{name}_'."
                    for name in clashes
                ]
            )
            arrays = {name + "_" * (name in clashes): array for name, array in arrays.items()}
        variables = {
            name: (["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(array.ndim - 2))], array)
            for name, array in arrays.items()
        }
        dataset = xarray.Dataset(variables, attrs=attributes)
        datasets[group] = dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})
    old = arviz.__version__.startswith("0.")
    return arviz.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)


def plot_traces(draws: Mapping[str, NDArray[Any]], names: Sequence[str], rows: int) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    elements = (
        (label, draws[name].reshape(*draws[name].shape[:2], -1)[..., place])
        for name in names
        for place, label in enumerate(element_labels(name, draws[name].shape[2:]))
    )
    shown = list(itertools.islice(elements, rows))
    figure, axes = pyplot.subplots(
        len(shown),
        2,
        figsize=(9, 0.4 + 1.3 * len(shown)),
        squeeze=False,
        width_ratios=(1, 2),
        layout="constrained",
    )
    for (label, values), (density, trace) in zip(shown, axes, strict=True):
        density.hist(values[np.isfinite(values)].astype(float), bins=60, density=True, color="0.55")
        density.set(ylabel=label, yticks=[])
        trace.plot(values[:_PLOTTED_CHAINS].T, linewidth=0.5, alpha=0.8)
        trace.margins(x=0)
    axes[0, 0].set_title("all chains", fontsize="medium")
    axes[0, 1].set_title(f"first {min(len(shown[0][1]), _PLOTTED_CHAINS)} chains", fontsize="medium")
    axes[-1, 1].set_xlabel("draw")
    return figure
