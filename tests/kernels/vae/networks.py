"""VAEs in plain PyTorch, and problems to compare them on."""

import torch
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.nn.functional import linear

from mixwell_kernels import VaeWeights


def problem(rows, sizes, dtype, device, gain=3):
    """Weights large enough that the logits and the posterior depend on x."""
    state = VaeWeights.initial(*sizes, seed=1).state_dict()
    weights = VaeWeights.of({key: gain * value for key, value in state.items()}, device, dtype)
    generator = torch.Generator().manual_seed(0)
    x = (1.4 * torch.rand(rows, sizes[0], generator=generator) - 0.2).clamp(0, 1)
    return weights, x.to(device, dtype), torch.randn(rows, sizes[2], generator=generator).to(device, dtype)


def network(dtype, inputs=60, hidden=24, latent=64):
    torch.manual_seed(0)
    layers = {
        "encoder": nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU()),
        "fc_mu": nn.Linear(hidden, latent),
        "fc_logvar": nn.Linear(hidden, latent),
        "decoder": nn.Sequential(
            nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, inputs), nn.Sigmoid()
        ),
    }
    return nn.ModuleDict(layers).to(dtype).requires_grad_(False)


class Reference:
    """The same network in float64, from torch's distributions."""

    def __init__(self, weights):
        self.state = {key: value.to(torch.float64, copy=True) for key, value in weights.state_dict().items()}

    def layer(self, name, inputs):
        return linear(inputs.double(), self.state[f"{name}.weight"], self.state[f"{name}.bias"])

    def posterior(self, x):
        hidden = self.layer("encoder.0", x).relu()
        return Normal(self.layer("fc_mu", hidden), (self.layer("fc_logvar", hidden) / 2).exp())

    def likelihood(self, z):
        return Bernoulli(
            logits=self.layer("decoder.2", self.layer("decoder.0", z).relu()), validate_args=False
        )

    def terms(self, x, noise):
        """elbo, recon and kl."""
        x, posterior = x.double(), self.posterior(x)
        recon = -self.likelihood(posterior.loc + posterior.scale * noise.to(x)).log_prob(x).sum(1)
        kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum(1)
        return -(recon + kl), recon, kl
