"""Compose reads its files, and what they point to exists. Nothing is started."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from deploy.checks.tools import ROOT, Fault, passed, plant, require, require_known_variables, run

TOOLS = ("docker-compose",)
_FILE = "compose/compose.yaml"
_FAULTS = (
    Fault("a misspelt field", _FILE, "read_only:", "readonly:", "readonly"),
    Fault("a mount of a missing file", _FILE, "./prometheus.yaml:", "./prometheus.yml:", "does not exist"),
)


def check(work: Path, options: Namespace) -> None:
    _check_files(ROOT / "deploy")
    passed("docker-compose reads the GPU and the CPU setup")
    plant(_FAULTS, ROOT / "deploy", work, _check_files)


def _services(folder: Path, *files: str) -> Any:
    chosen = [f"--file={folder / 'compose' / file}" for file in files]
    return json.loads(run("docker-compose", *chosen, "config", "--format=json"))["services"]


def _check_files(folder: Path) -> None:
    services = _services(folder, "compose.yaml")
    for service in services.values():
        for source in (Path(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"):
            require(source.exists() or source.name == "secrets", f"{source} does not exist")
        require(all(port.get("host_ip") == "127.0.0.1" for port in service["ports"]), "a port is public")
    gpu, cpu = services["mixwell"], _services(folder, "compose.yaml", "compose.cpu.yaml")["mixwell"]
    require_known_variables(cpu["environment"])
    require("nvidia" in json.dumps(gpu.get("deploy")), "compose.yaml reserves no GPU")
    require(not cpu.get("deploy"), "compose.cpu.yaml still reserves a GPU")
