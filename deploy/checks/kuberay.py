"""The Ray manifest, its image and their guide agree with how KubeRay and Ray behave. Nothing is started."""

import re
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

from deploy.checks.tools import ROOT, Fault, passed, plant, require
from mixwell_server.cluster.joining import MEMORY_RETRIES_VARIABLE
from mixwell_server.cluster.pool import RETRIES

TOOLS = ()
_MANIFEST, _DOCKERFILE = "mixwell.yaml", "Dockerfile"
_GUIDES = "deployment.md", "cluster.md"
_RETRIES_LINE = f'{{name: {MEMORY_RETRIES_VARIABLE}, value: "{RETRIES}"}}'
_FAULTS = (
    Fault(
        "a worker's token in envFrom",
        _MANIFEST,
        "envFrom: *quiet\n              env: *environment",
        "envFrom: [secretRef: {name: mixwell-ray-token}]",
        "wait-gcs-ready",
    ),
    Fault(
        "a base image that nobody builds", _DOCKERFILE, "=localhost/mixwell:", "=mixwell:", "no guide builds"
    ),
    Fault(
        "a guide that names such a base",
        "cluster.md",
        "IMAGE=localhost/mixwell:",
        "IMAGE=mixwell:",
        "no guide builds",
    ),
    Fault(
        "a pod whose image nobody builds", _MANIFEST, "&image mixwell-ray:", "&image ray:", "no guide builds"
    ),
    Fault(
        "endless retries after memory kills",
        _MANIFEST,
        _RETRIES_LINE,
        _RETRIES_LINE.replace(str(RETRIES), "-1"),
        "kills for memory",
    ),
)


def check(work: Path, options: Namespace) -> None:
    folder = shutil.copytree(ROOT / "deploy/kuberay", work / "kuberay")
    for guide in _GUIDES:
        shutil.copy(ROOT / "docs" / guide, folder)
    _check_files(folder)
    passed("workers get the token, every image is built, and retries after memory kills are bounded")
    plant(_FAULTS, folder, work, _check_files)


def _check_files(folder: Path) -> None:
    specs = {each["kind"]: each.get("spec") for each in yaml.safe_load_all((folder / _MANIFEST).read_text())}
    head, server = _container(specs["RayCluster"]["headGroupSpec"]), _container(specs["Deployment"])
    workers = [_container(group) for group in specs["RayCluster"]["workerGroupSpecs"]]
    for worker in workers:
        _check_token(worker, head)
    _check_images(folder, {container["image"] for container in (head, server, *workers)})
    # The process that submits a task counts its retries, so only the server's value matters.
    retries = _variables(server).get(MEMORY_RETRIES_VARIABLE, {}).get("value", str(RETRIES))
    require(
        retries == str(RETRIES),
        f"{MEMORY_RETRIES_VARIABLE} is {retries}, but kills for memory should get {RETRIES} retries",
    )


def _container(group: Any) -> Any:
    return group["template"]["spec"]["containers"][0]


def _variables(container: Any) -> dict[str, Any]:
    return {variable["name"]: variable for variable in container.get("env", ())}


def _check_token(worker: Any, head: Any) -> None:
    for name in "RAY_AUTH_MODE", "RAY_AUTH_TOKEN":
        require(
            name in _variables(worker) and _variables(worker)[name] == _variables(head).get(name),
            f"a worker needs the head's {name} in `env`: KubeRay does not copy `envFrom` to wait-gcs-ready",
        )


def _check_images(folder: Path, images: set[str]) -> None:
    guides = "".join((folder / guide).read_text() for guide in _GUIDES)
    bases = re.findall(r"MIXWELL_IMAGE=(\S+)", guides + (folder / _DOCKERFILE).read_text())
    missing = {*images, *bases} - set(re.findall(r"docker build -t (\S+)", guides))
    require(not missing, f"no guide builds an image called {', '.join(sorted(missing))}")
