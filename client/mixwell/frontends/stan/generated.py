"""Runs blocks on the client at given draws, all at once, with a lane for each draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.errors import InvalidArgumentError
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.blocks import Runner, TooLargeError, declarations
from mixwell.frontends.stan.source import Source
from mixwell.modeling.positions import Shape
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator

_CHUNK_ELEMENTS = 1 << 23  # of the longest vector, over the draws that run at once
_MOST_DRAWS = 1 << 16


@dataclass(frozen=True)
class Generator:
    source: Source
    data: Mapping[str, Any]
    blocks: Sequence[s.Block]
    names: Sequence[str]  # of the variables that it reports

    def run(self, draws: Arrays, count: int, seed: int) -> tuple[Arrays, list[str]]:
        """The values, and any warning. As in Stan, a draw for which a check fails has NaN throughout."""
        longest = max(
            [1, *(n for x in self.data.values() for n in x.shape), *(x[:1].size for x in draws.values())]
        )
        chunk, random = int(np.clip(_CHUNK_ELEMENTS // longest, 1, _MOST_DRAWS)), np.random.default_rng(seed)
        values: Arrays = {}
        failed, message, start = np.zeros(count, bool), "", 0
        while start < count:
            stop = min(start + chunk, count)
            runner = Runner(self.source, self.data, seed=random, draws=stop - start)
            runner.machine.tolerates_failures = True
            for name, x in draws.items():
                runner.set(name, x[start:stop].astype(np.float64, order="F"))  # as a `Store` has draws
            try:
                for block in self.blocks:
                    runner.run(block)
            except TooLargeError:
                if stop - start == 1:
                    raise
                chunk = max((stop - start) // 4, 1)
                continue
            for name in self.names:
                if (x := runner.get(name)).size:
                    dtype = (
                        np.int32
                        if x.dtype.kind == "i"
                        else np.result_type(np.float32, *draws.values() or [x])
                    )
                    values.setdefault(name, np.empty((count, *x.shape[1:]), dtype))[start:stop] = x
            for failure in runner.machine.failures:
                failed[start + failure.draws], message = True, message or failure.message
            start = stop
        if not failed.any():
            return values, []
        values = {name: x if x.dtype.kind == "f" else x.astype(np.float64) for name, x in values.items()}
        for x in values.values():
            x[failed] = np.nan
        return values, [
            f"A check failed at {failed.sum():,} of {count:,} draws, "
            f"where {', '.join(values)} are NaN: {message}"
        ]


@dataclass(frozen=True)
class StanSimulator(Simulator):
    """Predictions are the generated quantities, from the fitted parameters and this target's data."""

    source: Source
    program: s.Program
    data: Mapping[str, Any]
    shapes: Mapping[str, Shape]  # of the parameters

    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        blocks = [self.program[name] for name in ("transformed parameters", "generated quantities")]
        names = [x.name for block in blocks for x in declarations(block)]
        empty = {name: np.zeros(shape) for name, shape in self.shapes.items() if 0 in shape}
        draws = fitted.parameters({name: shape for name, shape in self.shapes.items() if name not in empty})
        values, warnings = Generator(self.source, {**self.data, **empty}, blocks, names).run(
            draws, fitted.count, seed
        )
        return Simulated({}, values, {}, warnings=warnings)

    def prior(self, count: int, seed: int) -> Simulated:
        raise _only_a_density()

    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        raise _only_a_density()


def _only_a_density() -> InvalidArgumentError:
    return InvalidArgumentError(
        "target is a Stan program, whose model block is a density and does not say how to draw from it; "
        "sample it with data that switch the likelihood off"
    )
