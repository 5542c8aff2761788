"""The programs of this folder, and the figures by which each is compared with Stan."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
PROGRAMS = sorted(path.stem for path in FOLDER.glob("programs/*.stan"))
DATA = FOLDER / "data.json"
RECORD = FOLDER / "recorded.json"
DRAWS = 4000  # of the generated quantities named random_*, at one point
LEVELS = (0.15, 0.5, 0.85)


def path_of(name):
    return FOLDER / "programs" / f"{name}.stan"


def recorded():
    return json.loads(RECORD.read_text())


def points_for(dim):
    """The first is positive, where every program has a density."""
    points = np.random.RandomState(1).uniform(-0.8, 0.8, (4, dim))
    points[0] = np.abs(points[0])
    points[1] = -np.abs(points[1])
    return points


def projected(x):
    """One number that changes with each element along the last axis, and with their order."""
    return x @ np.sin(1.0 + np.arange(x.shape[-1]) ** 2)


def statistics(draws):
    """Each element of a variable, and a mix of them, whose spread shows how they depend on each other."""
    flat = draws.reshape(len(draws), -1).astype(float)
    return np.column_stack([flat, projected(flat)])
