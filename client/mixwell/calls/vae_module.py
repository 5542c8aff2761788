"""A VAE's weights as a plain PyTorch module. torch is imported only when one is asked for."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, PreconditionError


def load_module(state_dict: Mapping[str, NDArray[Any]], module: Any) -> Any:
    try:
        import torch
        from torch import nn
    except ImportError as error:
        raise PreconditionError(
            "to_torch needs torch; run `pip install torch`, or use state_dict()"
        ) from error
    tensors = {key: torch.as_tensor(value) for key, value in state_dict.items()}

    def linear(name: str) -> nn.Module:
        weight = tensors[f"{name}.weight"]
        # Skipping the random start leaves torch's global generator alone.
        return nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], dtype=weight.dtype)

    if module is None:
        layers = {
            "encoder": nn.Sequential(linear("encoder.0"), nn.ReLU()),
            "fc_mu": linear("fc_mu"),
            "fc_logvar": linear("fc_logvar"),
            "decoder": nn.Sequential(linear("decoder.0"), nn.ReLU(), linear("decoder.2"), nn.Sigmoid()),
        }
        module = nn.ModuleDict(layers)
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(f"module is a {type(module).__name__}; pass a torch.nn.Module, or None")
    # torch would load the entries that fit before it complains of the others.
    wanted, found = (
        {key: tuple(value.shape) for key, value in entries.items()}
        for entries in (tensors, module.state_dict())
    )
    if wrong := sorted(key for key in wanted | found if wanted.get(key) != found.get(key)):
        raise InvalidArgumentError(
            f"module differs from the VAE in {wrong}; its state dict must have the shapes {wanted}"
        )
    module.load_state_dict(tensors)
    return module
