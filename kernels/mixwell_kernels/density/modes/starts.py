"""Points from which to look for modes."""

import numpy as np

from mixwell_kernels.density.spread import Array, Spread

_FROM_KNOWN = 4
# Multiples of a scale, by turns. A vague prior is wider than any mode, and a guess may be far too narrow.
_STATED_WIDTHS = (1, 1, 1 / 4, 1, 1, 1 / 32)
_GUESSED_WIDTHS = (1, 3, 1, 10, 2, 30)
_OWN_WIDTHS = (3, 10, 30)


def wide_starts(
    spread: Spread, known: Array, scales: Array, count: int, random: np.random.Generator
) -> Array:
    """`known` are draws from the modes that have been found, whose usual widths are `scales`."""

    def known_points(number: int) -> Array:
        return known[random.integers(len(known), size=number)]

    def by_turns(widths: tuple[float, ...], number: int) -> Array:
        return np.resize(np.array(widths, float), (number, 1))

    def prior_wide(number: int) -> Array:
        """In opposite pairs."""
        half = -(-number // 2)
        widths = np.where(spread.is_stated, by_turns(_STATED_WIDTHS, half), by_turns(_GUESSED_WIDTHS, half))
        offsets = random.standard_normal(widths.shape) * widths * spread.scales
        return spread.centres + np.vstack([offsets, -offsets])[:number]

    dim, eighth = known.shape[1], max(count // 8, 1)
    marked = known_points(min(max((len(rows) for _, rows in spread.landmarks), default=0), 2 * eighth))
    for (start, stop), rows in spread.landmarks:
        marked[:, start:stop] = np.resize(random.permutation(rows), (len(marked), stop - start))
    # With many coordinates, modes often differ in a few, and a start that is far out in all learns little.
    few = random.integers(dim, size=(eighth, 1)) == np.arange(dim)
    few |= random.random(few.shape) < by_turns((0, 0.1, 0.3), eighth)
    around = known_points(eighth) + random.standard_normal(few.shape) * scales * by_turns(_OWN_WIDTHS, eighth)
    parts = [
        known[:: -(-len(known) // _FROM_KNOWN)],
        2 * spread.centres - known_points(1),
        np.stack([spread.centres, np.zeros(dim)]),  # where a sparse prior has its spike
        marked,
        np.where(few, prior_wide(eighth), known_points(eighth)),
        np.where(few[:2], 0.0, known_points(len(few[:2]))),
        around,
    ]
    return np.vstack([*parts, prior_wide(max(count - sum(map(len, parts)), 2))])
