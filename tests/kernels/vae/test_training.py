import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixwell_kernels import InputError, LimitError, elbo
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vae import step, training
from mixwell_kernels.vae.step import TrainingState
from mixwell_kernels.vae.training import Epoch, Trainer, shuffled, training_warnings
from tests import philox
from tests.kernels.vae.networks import Reference, problem

LONG = pytest.mark.long
SIZES = 13, 9, 11


@pytest.fixture(params=["fused", "batched"])
def path(request, device, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(step, "MAX_FUSED_WORK", 0)
    elif not backend_for(device).gpu:
        pytest.skip("the CPU has only the batched path")
    return request.param


def trained(state, x, epochs, **settings):
    trainer = Trainer(state, x, **{"seed": 5} | settings)
    assert sum(trainer.run(epochs)) == len(trainer.history) * len(x)
    return trainer


def torch_training(weights, x, epochs, batch_size, learning_rate=1e-3):
    """Float64 autograd and torch's Adam, on the same batches and noise."""
    network, history, steps = Reference(weights), [], 0
    optimiser = torch.optim.Adam([value.requires_grad_() for value in network.state.values()], learning_rate)
    for epoch in range(epochs):
        history.append(0)
        for batch in x[shuffled(5, epoch, len(x))].split(batch_size):
            noise = philox.normals(5, philox.LATENT_NOISE, len(batch), weights.sizes[2], steps)
            bounds = network.terms(batch, noise)[0]
            optimiser.zero_grad()
            (-bounds.mean()).backward()
            optimiser.step()
            history[-1], steps = history[-1] + bounds.sum().item() / len(x), steps + 1
    return network.state, history


def assert_same_bits(first, second):
    assert (first.steps, first.epochs) == (second.steps, second.epochs)
    torch.testing.assert_close(first.weights.state_dict(), second.weights.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(first.moments, second.moments, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (37, SIZES),
        (8, (100, 72, 36)),  # multiples of 4, sums longer than a block's slices, a latent wider than a warp
        (3, (1, 1, 1)),
        pytest.param(128, (784, 256, 32), marks=LONG),
        pytest.param(301, (1501, 5, 130), marks=LONG),
    ],
    ids=str,
)
def test_gradients_match_float64_autograd(device, path, dtype, rows, sizes):
    weights, x, _ = problem(rows, sizes, dtype, device, gain=2)
    trainer = trained(TrainingState(weights), x, 1, batch_size=1000)
    leaves, history = torch_training(weights, x, 1, rows)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-11
    assert trainer.path == path
    assert trainer.history[0].elbo == pytest.approx(history[0], rel=tolerance)
    layers = ["encoder.0"], ["fc_mu", "fc_logvar"], ["decoder.0"], ["decoder.2"]
    for names, moments in zip(layers, trainer.state.moments, strict=True):
        weight, bias = (torch.cat([leaves[f"{n}.{part}"].grad for n in names]) for part in ("weight", "bias"))
        expected = torch.column_stack([weight, bias])
        # After one step, Adam's first moment is a tenth of the gradient.
        error = tolerance * expected.abs().max().item()
        torch.testing.assert_close(10 * moments[0].double(), expected, rtol=0, atol=error)


def test_epochs_with_a_short_last_batch_match_torchs_adam(device, path, dtype):
    weights, x, _ = problem(23, SIZES, dtype, device)
    trainer = trained(TrainingState(weights), x, 3, batch_size=10, learning_rate=0.01, validation=x[:5])
    expected, history = torch_training(weights, x, 3, 10, 0.01)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    actual = {key: value.double() for key, value in trainer.state.weights.state_dict().items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    assert [epoch.elbo for epoch in trainer.history] == pytest.approx(history, rel=tolerance)
    held_out = elbo(trainer.state.weights, x[:5], seed=5).elbo.mean().item()
    assert trainer.history[-1].validation_elbo == pytest.approx(held_out)


def test_pauses_and_resuming_change_no_bit(device, path, monkeypatch):
    weights, x, _ = problem(23, SIZES, torch.float32, device)
    start = TrainingState(weights)
    whole = trained(start, x, 3, batch_size=10)
    monkeypatch.setattr(training, "GPU_PAUSE_WORK", 1)
    monkeypatch.setattr(training, "CPU_PAUSE_WORK", 1)
    stopped = Trainer(start, x, batch_size=10, seed=5)
    pauses = stopped.run(3)
    assert [next(pauses) for _ in range(5)] == [10, 10, 3, 10, 10]
    assert (stopped.state.epochs, stopped.state.steps) == (1, 3)
    with pytest.raises(InputError, match="stopped inside an epoch"):
        next(stopped.run(1))
    resumed = trained(stopped.state, x, 2, batch_size=10)
    assert_same_bits(resumed.state, whole.state)
    assert stopped.history + resumed.history == whole.history
    assert trained(start, x, 1, batch_size=10, seed=6).history[0] != whole.history[0]


def test_each_epoch_has_its_own_order_of_every_row():
    orders = [shuffled(seed, epoch, 50).tolist() for seed in (0, 2**64 - 1) for epoch in (0, 1)]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len({tuple(order) for order in orders}) == 4


def test_a_diverged_epoch_is_dropped(device, path):
    weights, x, _ = problem(23, SIZES, torch.float32, device)
    state = trained(TrainingState(weights), x, 1).state
    trainer = trained(state, x, 5, batch_size=10, learning_rate=1e4)
    assert trainer.diverged
    assert trainer.state is state
    assert_same_bits(state, trained(TrainingState(weights), x, 1).state)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([Epoch(-9, None)], None),
        ([Epoch(-9, held_out) for held_out in (-9, -5, -7, -5.5, -7)], None),
        ([Epoch(-9, held_out) for held_out in (-9, -5, -7, -7, -8)], "peaked at -5 in epoch 2"),
        ([Epoch(-9, None), Epoch(-1e9, None)], "far worse than an untrained"),
    ],
)
def test_runs_that_went_wrong_are_reported(history, expected):
    found = training_warnings(problem(1, SIZES, torch.float32, "cpu")[0], history, diverged=False)
    assert [expected in warning for warning in found] == [True] * bool(expected)


def test_bad_arguments_are_refused():
    weights, x, _ = problem(3, SIZES, torch.float32, "cpu")
    bad = x.clone()
    bad[2, 7] = -0.5
    for settings, error, message in [
        ({"x": bad}, InputError, r"X\[2, 7\] is -0.5.*scale X to \[0, 1\]"),
        ({"validation": bad}, InputError, r"validation\[2, 7\] is -0.5"),
        ({"x": x * math.nan}, InputError, r"X\[0, 0\] is NaN"),
        ({"x": x[:0]}, InputError, "no empty axis"),
        ({"validation": x[:, 1:]}, InputError, r"validation has shape \(3, 12\)"),
        ({"learning_rate": math.nan}, InputError, "learning_rate is nan"),
        ({"batch_size": 2**21}, LimitError, "batch_size"),
    ]:
        with pytest.raises(error, match=message):
            Trainer(TrainingState(weights), **{"x": x} | settings)


@pytest.mark.gpu
@pytest.mark.parametrize("batch_size", [128, 4096])
def test_other_threads_and_torchs_tf32_flag_change_no_bit(monkeypatch, batch_size):
    weights, x, _ = problem(5000, (784, 256, 32), torch.float32, torch.device("cuda", 0), gain=1)

    def train(_):
        torch.cuda.synchronize()  # would break a stream capture in another thread
        return trained(TrainingState(weights), x, 2, batch_size=batch_size)

    alone = train(0)
    assert alone.path == ("fused" if batch_size == 128 else "batched")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with ThreadPoolExecutor(4) as pool:
        for trainer in pool.map(train, range(16)):
            assert_same_bits(trainer.state, alone.state)
