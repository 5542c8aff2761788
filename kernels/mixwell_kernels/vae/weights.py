"""The weights of a variational autoencoder, checked once."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mixwell_kernels.checks import check_finite, check_float, check_range, check_shape, resolve_seed
from mixwell_kernels.errors import InputError

MAX_WIDTH = 2**20
MAX_PARAMETERS = 2**30
_LAYERS = ("encoder.0", "fc_mu", "fc_logvar", "decoder.0", "decoder.2")
KEYS = tuple(f"{layer}.{part}" for layer in _LAYERS for part in ("weight", "bias"))
Sizes = tuple[int, int, int]


def parameter_shapes(input_dim: int, hidden_dim: int, latent_dim: int) -> dict[str, tuple[int, ...]]:
    """The shape of each entry of a state dict. Refuses sizes past the limits."""
    for name, size in ("input_dim", input_dim), ("hidden_dim", hidden_dim), ("latent_dim", latent_dim):
        check_range(name, size, 1, MAX_WIDTH)
    head = latent_dim, hidden_dim
    layers = (hidden_dim, input_dim), head, head, (hidden_dim, latent_dim), (input_dim, hidden_dim)
    count = sum(outputs * (inputs + 1) for outputs, inputs in layers)
    check_range("the number of parameters", count, 1, MAX_PARAMETERS)
    return dict(zip(KEYS, (shape for layer in layers for shape in (layer, layer[:1])), strict=True))


@dataclass(frozen=True, eq=False)
class Layer:
    weight: torch.Tensor  # (outputs, inputs)
    bias: torch.Tensor


@dataclass(frozen=True, eq=False)
class VaeWeights:
    """One hidden ReLU layer each way, a diagonal Gaussian posterior and Bernoulli outputs.

    Build one with `of` or `initial`.
    """

    encoder: Layer
    heads: Layer  # fc_mu above fc_logvar, so that one product gives both
    decoder: Layer
    output: Layer

    @classmethod
    def of(
        cls,
        state_dict: Mapping[str, torch.Tensor],
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        sizes: tuple[int, int, int] | None = None,
    ) -> "VaeWeights":
        """Check and copy a state dict. What is not given is taken from its tensors.

        `sizes` is (input_dim, hidden_dim, latent_dim).
        """
        missing, unknown = sorted({*KEYS} - {*state_dict}), sorted({*state_dict} - {*KEYS})
        if missing or unknown:
            faults = [f"lacks {missing}"] * bool(missing) + [f"has the unknown {unknown}"] * bool(unknown)
            raise InputError(f"state_dict {' and '.join(faults)}; its keys must be {list(KEYS)}")
        first, head = state_dict["encoder.0.weight"], state_dict["fc_mu.weight"]
        if sizes is None:
            check_shape("state_dict['encoder.0.weight']", first, "hidden_dim", "input_dim")
            check_shape("state_dict['fc_mu.weight']", head, "latent_dim", "hidden_dim")
            sizes = first.shape[1], first.shape[0], head.shape[0]
        copies = {}
        for key, shape in parameter_shapes(*sizes).items():
            name, tensor = f"state_dict[{key!r}]", state_dict[key].detach()
            check_shape(name, tensor, *shape)
            copies[key] = tensor.to(
                device or first.device, dtype or first.dtype, copy=True, memory_format=torch.contiguous_format
            )
            check_float(name, copies[key])
            check_finite(name, copies[key])
        encoder, mean, log_var, decoder, output = (
            Layer(copies[f"{layer}.weight"], copies[f"{layer}.bias"]) for layer in _LAYERS
        )
        heads = Layer(torch.cat([mean.weight, log_var.weight]), torch.cat([mean.bias, log_var.bias]))
        return cls(encoder, heads, decoder, output)

    @classmethod
    def initial(
        cls,
        input_dim: int,
        hidden_dim: int,
        latent_dim: int,
        *,
        seed: int | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "VaeWeights":
        """Random weights, distributed as torch.nn.Linear's. A seed gives the same ones on every device."""
        shapes = parameter_shapes(input_dim, hidden_dim, latent_dim)
        generator = torch.Generator().manual_seed(resolve_seed(seed))
        state_dict = {}
        for key, shape in shapes.items():
            bound = shapes[key.replace("bias", "weight")][1] ** -0.5
            values = torch.empty(shape, dtype=torch.float32)
            state_dict[key] = values.uniform_(-bound, bound, generator=generator)
        return cls.of(state_dict, device, dtype)

    @functools.cached_property
    def sizes(self) -> Sizes:
        """(input_dim, hidden_dim, latent_dim)."""
        hidden_dim, input_dim = self.encoder.weight.shape
        return input_dim, hidden_dim, self.decoder.weight.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.weight.dtype

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Views of the weights, under the keys that `of` takes."""
        mean, log_var = map(Layer, self.heads.weight.chunk(2), self.heads.bias.chunk(2))
        layers = self.encoder, mean, log_var, self.decoder, self.output
        return dict(zip(KEYS, (part for layer in layers for part in (layer.weight, layer.bias)), strict=True))
