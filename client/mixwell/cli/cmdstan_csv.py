"""Writes draws as CmdStan does, one CSV file for each chain, for R's posterior and for ArviZ."""

import re
from pathlib import Path

import numpy as np

from mixwell.posterior import Posterior
from mixwell.version import __version__

_STATISTICS = {
    "lp__": "lp",
    "accept_stat__": "acceptance_rate",
    "stepsize__": "step_size",
    "treedepth__": "tree_depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "energy__": "energy",
}


def column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Indices start at 1, and the first changes fastest. CmdStan marks a part of a tuple with ":"."""
    name = re.sub(r"[^\w:]", "_", name.replace(".", ":"))
    return [".".join([name, *(str(at + 1) for at in index[::-1])]) for index in np.ndindex(shape[::-1])]


def write_cmdstan_csv(path: Path, posterior: Posterior, model: str) -> list[Path]:
    """Several chains go to "NAME_1.csv", "NAME_2.csv" and so on."""
    stats = {column: posterior.stats[name] for column, name in _STATISTICS.items() if name in posterior.stats}
    arrays = stats | dict(posterior.load())
    header = ",".join(column for name, x in arrays.items() for column in column_names(name, x.shape[2:]))
    digits, chains, draws = (
        9 if posterior.precision == "float32" else 17,
        posterior.num_chains,
        posterior.num_draws,
    )
    paths = [path.with_stem(f"{path.stem}_{chain + 1}") for chain in range(chains)] if chains > 1 else [path]
    for chain, own in enumerate(paths):
        settings = [
            f"mixwell_version = {__version__}",
            f"model = {re.sub(r'[^A-Za-z0-9_]', '_', model)}_model",
            "method = sample",
            f"num_samples = {draws}",
            "num_warmup = 0",
            "save_warmup = 0",
            "thin = 1",
            f"id = {chain + 1}",
            f"seed = {posterior.seed}",
        ]
        table = np.column_stack([x[chain].reshape(draws, -1, order="F") for x in arrays.values()]).astype(
            np.float64
        )
        comments = "".join(f"# {line}\n" for line in settings)
        np.savetxt(own, table, f"%.{digits}g", ",", header=comments + header, comments="")
    return paths
