"""`mixwell serve`: flags, logging and start-up errors."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import sys
from typing import Any

import typer

from mixwell.errors import MixwellError
from mixwell_server.base.logs import start_logging
from mixwell_server.base.settings import Settings

_PRIVATE: dict[str, Any] = {"metrics_listen": "off", "log_format": "text", "log_level": "warning"}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


# A private server belongs to one client, so variables that were set for a shared one do not apply to it.
@app.command(
    help="Run a Mixwell server.",
    context_settings={"auto_envvar_prefix": None if "--private" in sys.argv else "MIXWELL"},
)
@functools.wraps(Settings, ("__annotations__",), ())
def serve(**flags: Any) -> None:
    from mixwell_kernels import KernelError  # loads torch, which --help does not need
    from mixwell_server.base.memory import keep_freed_buffers

    keep_freed_buffers()
    settings = Settings(**flags)
    private = settings.private
    if private:
        settings = dataclasses.replace(settings, **_PRIVATE)
    try:
        start_logging(settings.log_format, settings.log_level)
        from mixwell_server import server  # once logging captures the warnings of its imports

        status = asyncio.run(server.serve(settings))
    except (MixwellError, KernelError) as error:
        print(error if private else f"error: {error}", file=sys.stdout if private else sys.stderr)
        raise typer.Exit(1) from None
    if private:
        with contextlib.suppress(OSError):  # a killed client cannot remove the socket's folder
            os.rmdir(os.path.dirname(settings.listen.removeprefix("unix:")))
    logging.shutdown()
    os._exit(status)  # a handler's thread may be waiting for a compiler


if __name__ == "__main__":
    app(prog_name="mixwell serve")
