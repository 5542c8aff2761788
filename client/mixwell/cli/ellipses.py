"""Draws fitted mixtures over their rows."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.calls.gmm import GMM

MOST_PANELS = 12
_MOST_POINTS = 5000
_RADIUS = math.sqrt(-2 * math.log(0.05))  # of the ellipse that holds 95% of a two-dimensional normal


def save_plot(path: Path, panels: Sequence[tuple[str, GMM, NDArray[Any], list[str]]]) -> None:
    """Each panel is a title, a fit, its rows and their column names. It shows the first two columns."""
    from matplotlib.figure import Figure

    across = min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    figure = Figure((5 * across, 4 * down), layout="constrained")
    for index, (title, gmm, rows, names) in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        shown = rows[:: 1 + len(rows) // _MOST_POINTS]
        (_draw_densities if len(names) == 1 else _draw_ellipses)(axes, gmm, shown)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(names[0], parse_math=False)
        axes.set_ylabel([*names, "density"][1], parse_math=False)
    figure.savefig(path, dpi=120)


def _covariances(gmm: GMM) -> NDArray[np.float64]:
    count, dim = gmm.means.shape
    if gmm.covariance_type in ("full", "tied"):
        return np.broadcast_to(gmm.covariances, (count, dim, dim))
    return gmm.covariances.reshape(count, -1, 1) * np.eye(dim)


def _draw_ellipses(axes: Any, gmm: GMM, rows: NDArray[Any]) -> None:
    labels, angles = gmm.predict(rows), np.linspace(0, 2 * math.pi, 200)
    circle = _RADIUS * np.stack([np.cos(angles), np.sin(angles)])
    for k, covariance in enumerate(_covariances(gmm)):
        if gmm.weights[k] > 0:
            outline = gmm.means[k, :2, None] + np.linalg.cholesky(covariance[:2, :2]) @ circle
            axes.scatter(*rows[labels == k, :2].T, s=8, alpha=0.5, color=f"C{k}", linewidths=0)
            axes.plot(*outline, color=f"C{k}")
            axes.annotate(str(k), gmm.means[k, :2], ha="center", va="center", weight="bold")


def _draw_densities(axes: Any, gmm: GMM, rows: NDArray[Any]) -> None:
    edges = axes.hist(rows[:, 0], bins=50, density=True, color="0.85")[1]
    grid = np.linspace(edges[0], edges[-1], 400)
    for k, variance in enumerate(_covariances(gmm)[:, 0, 0]):
        density = np.exp(-0.5 * (grid - gmm.means[k, 0]) ** 2 / variance) / math.sqrt(2 * math.pi * variance)
        axes.plot(grid, gmm.weights[k] * density, color=f"C{k}")
