"""What the kernels raise. Each message names the argument, the cause and the remedy."""

from collections.abc import Callable


class KernelError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(KernelError, ValueError):
    """An argument has the wrong shape, type or value."""


class LimitError(InputError):
    """A size is past a stated limit."""


class ToolchainError(KernelError, RuntimeError):
    """A compiler or a driver is missing or unusable."""


class CompileError(KernelError, RuntimeError):
    """A compiler rejected a program."""


class DeviceError(KernelError, RuntimeError):
    """The CUDA driver reported a failure."""


CheckCancelled = Callable[[], None]  # called between launches; it raises once the caller has cancelled


def never_cancelled() -> None:
    pass
