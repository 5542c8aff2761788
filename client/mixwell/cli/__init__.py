"""The `mixwell` command."""

import os
import sys
import warnings
from typing import Annotated

import typer

from mixwell.cli.demo import demo
from mixwell.cli.fit_gmm import fit_gmm
from mixwell.cli.remote import with_remote
from mixwell.cli.sample import sample
from mixwell.cli.status import jobs, status
from mixwell.errors import MixwellError, MixwellWarning
from mixwell.version import __version__
from mixwell.wire.private_server import server_command

app = typer.Typer(
    help="MCMC, Gaussian mixtures and variational inference on a GPU server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mixwell {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    warnings.simplefilter("ignore", MixwellWarning)  # commands print a result's warnings themselves


for _command in demo, fit_gmm, sample, status, jobs:
    app.command()(with_remote(_command))


@app.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def serve(context: typer.Context) -> None:
    """Run a server."""
    command = server_command()
    os.execv(command[0], [*command, *context.args])


def main() -> None:
    try:
        app(prog_name="mixwell")
    except MixwellError as error:
        sys.exit(f"error: {error}")
