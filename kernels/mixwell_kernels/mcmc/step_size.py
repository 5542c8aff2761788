"""The host's side of step_size.cuh: a float32 tensor with one StepSizeTuner in each row."""

import torch

_FIELDS = ("log_step", "log_average", "shortfall", "log_anchor", "count")


def new_tuners(step_sizes: torch.Tensor) -> torch.Tensor:
    log_steps = step_sizes.log().float()
    zeros = torch.zeros_like(log_steps)
    return torch.stack([log_steps if name.startswith("log_") else zeros for name in _FIELDS], 1)


def tuned_step_sizes(tuners: torch.Tensor) -> torch.Tensor:
    return tuners[:, _FIELDS.index("log_average")].double().exp()
