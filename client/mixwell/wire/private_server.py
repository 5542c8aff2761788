"""A child server for one client."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

from mixwell.errors import PreconditionError

_EXIT_SECONDS = 10.0


def server_command() -> list[str]:
    if importlib.util.find_spec("mixwell_server") is None:
        raise PreconditionError(
            "only Mixwell's client is installed here. Give the address of a running server (or set "
            "MIXWELL_ADDRESS), or install the whole project with `pip install .` in its folder"
        )
    return [sys.executable, "-P", "-m", "mixwell_server"]


class PrivateServer:
    """Listens on a socket that only this user can open, and exits when our end of its pipe closes."""

    def __init__(self, device: str | None) -> None:
        command, self._parent = server_command(), os.getpid()
        # A socket's path may have at most 107 bytes.
        short = len(os.fsencode(tempfile.gettempdir())) < 80
        self._folder = tempfile.mkdtemp(prefix="mixwell-", dir=None if short else "/tmp")
        self.address = f"unix:{self._folder}/socket"
        command += ["--private", "--listen", self.address, *(["--device", device] if device else [])]
        # A session of its own: Ctrl-C in a terminal stops a call, not the server.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        try:
            self._wait_until_serving()
        except BaseException:
            self.process.kill()
            self.stop()
            raise

    def _wait_until_serving(self) -> None:
        assert self.process.stdout
        output = ""
        for line in self.process.stdout:
            if line.startswith("serving "):
                return
            output += line
        cause = output.strip() or "see its error above"
        raise PreconditionError(f"the private server did not start: {cause}")

    @property
    def is_our_child(self) -> bool:
        """False in a forked copy of the client, which leaves the server running."""
        return os.getpid() == self._parent

    def stop(self) -> None:
        if not self.is_our_child:
            return
        self.process.terminate()
        try:
            self.process.communicate(timeout=_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
