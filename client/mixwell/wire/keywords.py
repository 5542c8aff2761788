"""Answers a keyword that a call does not take, such as another library's, with what to write instead."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from mixwell.errors import UnknownArgumentError

P = ParamSpec("P")
R = TypeVar("R")

# Our keyword, how to write it, and its names in PyMC, NumPyro, Stan and nutpie.
_RENAMED = (
    ("warmup", "warmup=", "tune num_warmup iter_warmup n_warmup num_tune burn burnin"),
    ("draws", "draws=", "num_samples iter_sampling n_samples samples num_draws n_draws"),
    ("chains", "chains=", "num_chains n_chains nchains"),
    ("seed", "seed=", "random_seed rng_key random_state rng key"),
    ("init", "init=", "initvals inits init_params init_strategy init_mean start"),
    ("thin", "thin=", "thinning"),
    ("variables", "variables=", "var_names"),
    ("progress", "progress=", "progressbar progress_bar show_progress"),
    ("sampler", "sampler=mx.AdaptiveNUTS(target_accept=...)", "target_accept target_accept_prob adapt_delta"),
    ("sampler", "sampler=mx.AdaptiveNUTS(max_depth=...)", "max_depth max_treedepth max_tree_depth maxdepth"),
    ("sampler", "sampler=mx.NUTS(step_size=...)", "step_size"),
    (
        "sampler",
        "sampler=mx.NUTS(...), or another sampler",
        "step nuts nuts_sampler nuts_sampler_kwargs kernel",
    ),
    ("target", "target=mx.from_pymc(model), or another target", "model"),
)
_NEEDLESS = (
    ("the server runs all chains in parallel", "cores parallel_chains chain_method blas_cores mp_ctx"),
    ("call to_arviz() on the result", "return_inferencedata idata_kwargs"),
    ("every result is checked, and lists its warnings", "compute_convergence_checks"),
    ("warm-up draws are never kept", "discard_tuned_samples save_warmup"),
)


def hinting(method: Callable[P, R]) -> Callable[P, R]:
    """Decorates a method that takes no `**options`."""
    known = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        if unknown := [name for name in keywords if name not in known]:
            refusals = (f"{method.__name__}() has no argument {x!r}; {_hint(x, known)}" for x in unknown)
            raise UnknownArgumentError(". ".join(refusals))
        return method(*arguments, **keywords)

    return checked


def _hint(name: str, known: Collection[str]) -> str:
    for ours, spelling, theirs in _RENAMED:
        if ours in known and name in theirs.split():
            return f"use {spelling}"
    for reason, theirs in _NEEDLESS:
        if name in theirs.split():
            return f"leave it out: {reason}"
    close = difflib.get_close_matches(name, known, 1)
    return f"did you mean {close[0]}=?" if close else f"it takes {', '.join(known)}"
