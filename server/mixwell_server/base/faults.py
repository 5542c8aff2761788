"""Tells an error that has poisoned the CUDA context, which only a new process mends, from any other."""

import logging
from collections.abc import Callable

from mixwell.errors import MixwellError
from mixwell_kernels import InputError
from mixwell_kernels.runtime import Backend

EXIT_STATUS = 70
_log = logging.getLogger("mixwell_server.faults")


class Faults:
    def __init__(self, backend: Backend) -> None:
        self.fatal = ""  # what the device said
        self.on_fatal: Callable[[], object] = lambda: None
        self._backend = backend

    def is_fatal(self, error: BaseException) -> bool:
        """Asks the device, since every request to a poisoned context fails, whatever the first error was."""
        if not (self.fatal or isinstance(error, MixwellError | InputError)):
            try:
                self._backend.synchronize()
            except Exception as answer:
                self.fatal = str(answer) or type(answer).__name__
                _log.critical("the device has failed; exiting", exc_info=error, extra={"cause": self.fatal})
                self.on_fatal()
        return bool(self.fatal)
