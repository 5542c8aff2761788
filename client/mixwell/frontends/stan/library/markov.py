"""Hidden Markov models. `log_omegas` has a row for each state and a column for each time."""

from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays
from mixwell.frontends.stan.library.arrays import (
    as_row,
    entry,
    expanded,
    log_softmax,
    log_sum_exp,
    transposed,
)
from mixwell.frontends.stan.library.categorical import category_draws, require_simplex
from mixwell.frontends.stan.library.signatures import Call, Family
from mixwell.frontends.stan.library.special import exp, log
from mixwell.modeling import tensors
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, move_axis

family = Family("Distributions")
_ARGUMENTS = "matrix, matrix, vector"


def _forward(call: Call, log_omegas: Tensor, transitions: Tensor, first: Tensor) -> Tensor:
    """The log joint density of each state and the observations so far, with a row for each time."""
    arrays.same_sizes(log_omegas.shape[-2], arrays.order_of(transitions), first.shape[-1])
    if not log_omegas.size:
        raise Unsupported("there are no states or no observations; give at least one of each")
    require_simplex(call, transitions)
    require_simplex(call, first)
    shape = np.broadcast_shapes(log_omegas.shape[:-1], transitions.shape[:-1], first.shape)
    start = broadcast(log(first) + entry(log_omegas, 0), shape)
    later = move_axis(arrays.part(log_omegas, 1, log_omegas.shape[-1]), -1, 0)

    def step(state: Tensor, log_omega: Tensor) -> Tensor:
        top = expanded(arrays.largest(state))
        top = top if known(top) else top.apply("stop_gradient")
        return log(arrays.total(transposed(transitions) * as_row(exp(state - top)))) + top + log_omega

    if known(start, transitions, later) or not later.shape[0]:
        states = [start]
        for log_omega in later:
            states.append(step(states[-1], log_omega))
        return arrays.stack(states, 1)
    graph = tensors.graph_of(start, transitions, later)
    _, (rest,) = tensors.scan(graph, lambda x, y: ([step(x[0], y[0])],) * 2, [start], [later], later.shape[0])
    return arrays.join([as_row(start), move_axis(rest, 0, -2)], 2)


@family("hmm_marginal", f"{_ARGUMENTS} -> real")
def _marginal(call: Call, log_omegas: Tensor, transitions: Tensor, first: Tensor) -> Tensor:
    return log_sum_exp(entry(_forward(call, log_omegas, transitions, first), log_omegas.shape[-1] - 1, -2))


@family("hmm_hidden_state_prob", f"{_ARGUMENTS} -> matrix")
def _state_probabilities(call: Call, log_omegas: Any, transitions: Any, first: Any) -> Any:
    if not known(log_omegas, transitions, first):
        raise Unsupported("hmm_hidden_state_prob has no gradient; call it in generated quantities")
    joint = _forward(call, log_omegas, transitions, first)
    later = np.zeros(joint[..., 0, :].shape)
    for at in range(joint.shape[-2] - 1, 0, -1):
        later = log_sum_exp(np.log(transitions) + as_row(later + log_omegas[..., at]))
        joint[..., at - 1, :] += later
    return transposed(np.exp(log_softmax(joint)))


@family("hmm_latent_rng", f"{_ARGUMENTS} -> int[]")
def _state_draws(call: Call, log_omegas: Any, transitions: Any, first: Any) -> Any:
    joint = _forward(call, log_omegas, transitions, first)
    states = np.empty((*call.lanes, joint.shape[-2]), np.int64)
    onward = np.zeros(())  # the log probability of moving to the next state that was drawn
    for at in reversed(range(joint.shape[-2])):
        states[..., at] = category_draws(call, joint[..., at, :] + onward)
        onward = np.log(arrays.pick(transitions, expanded(states[..., at] - 1, 2))[..., 0])
    return states
