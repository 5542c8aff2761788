"""A throwaway certificate authority, made with the openssl command."""

import subprocess
from pathlib import Path

_NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null"


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder = Path(folder)
        self.cert, self.key = self._new(name, f"/CN={name}", "-addext", "basicConstraints=critical,CA:TRUE")

    def issue(self, name, alternative_names="DNS:localhost,IP:127.0.0.1", subject=None):
        """The paths of a certificate and its key."""
        extension = ("-addext", f"subjectAltName={alternative_names}") if alternative_names else ()
        return self._new(name, subject or f"/CN={name}", "-CA", self.cert, "-CAkey", self.key, *extension)

    def _new(self, name, subject, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = [*_NEW.split(), "-subj", subject, "-out", cert, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return cert, key
