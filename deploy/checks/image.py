"""buildah builds the Dockerfile and runs the image, with no container engine. Needs root and 30 GB."""

import contextlib
import json
import os
import re
import secrets
import shutil
import ssl
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import mixwell as mx
from deploy.checks.tools import ROOT, background, passed, refused, require, require_known_variables, run
from tests.authority import Authority
from tests.serving import eventually

TOOLS = "buildah", "openssl"
_IMAGE = "localhost/mixwell:check"
# A chroot shares this machine's network, so the image's own addresses would open it to others.
_LOOPBACK = {f"MIXWELL_{port}LISTEN": "127.0.0.1:0" for port in ("", "HEALTH_", "METRICS_")}


class _Buildah:
    def __init__(self, store: Path) -> None:
        # The default limits are higher than a process inside a container may ask for.
        limits = ["nofile=4096:4096", "nproc=4096:4096"]
        (store / "containers.conf").write_text(f"[containers]\ndefault_ulimits = {json.dumps(limits)}\n")
        self.command = (
            "buildah",
            "--storage-driver=vfs",
            f"--root={store / 'images'}",
            f"--runroot={store / 'run'}",
        )
        self.env = {
            "CONTAINERS_CONF": str(store / "containers.conf"),
            "BUILDAH_ISOLATION": "chroot",
            "BUILDAH_FORMAT": "docker",  # the OCI format has no health check
            "TMPDIR": str(store),
        }

    def __call__(self, *arguments: object) -> str:
        return run(*self.command, *arguments, env=self.env).strip()


class _Container:
    """Each volume is a folder that the image's user owns, as under Kubernetes."""

    def __init__(self, buildah: _Buildah, name: str, config: Any, work: Path) -> None:
        self._buildah, self._name, self.config, self._work = buildah, name, config, work
        self.mounts = {path: work / path.strip("/").replace("/", "-") for path in config["Volumes"]}
        for path, folder in self.mounts.items():
            buildah("config", f"--volume={path}-", name)  # else buildah's own volume hides ours
            folder.mkdir()
            os.chown(folder, *map(int, config["User"].split(":")))

    def _arguments(self, command: list[str], variables: dict[str, str]) -> list[str]:
        mounts = [f"--volume={folder}:{path}" for path, folder in self.mounts.items()]
        # In a chroot, tini is not process 1.
        settings = [
            f"--env={name}={value}"
            for name, value in {"TINI_SUBREAPER": "1", **_LOOPBACK, **variables}.items()
        ]
        return ["run", *mounts, *settings, self._name, "--", *command]

    def run(self, *command: str, **variables: str) -> str:
        return self._buildah(*self._arguments(list(command), variables))

    @contextlib.contextmanager
    def serving(self, **variables: str) -> Iterator[tuple[str, str]]:
        """Yields the addresses for calls and health, and then ends the server as an engine would."""
        log, buildah = self._work / "server.log", self._buildah
        arguments = self._arguments(self.config["Entrypoint"] + self.config["Cmd"], variables)
        with background(log, *buildah.command, *arguments, env=buildah.env) as process:
            eventually(lambda: "serving " in log.read_text() or process.poll() is not None, 300)
            announced = re.search(r"serving (\S+) on .*, health at (\S+),", log.read_text())
            assert announced, f"the server did not start:\n{log.read_text()}"
            try:
                yield announced[1], announced[2]
            finally:
                children = psutil.Process(process.pid).children(recursive=True)
                for init in (child for child in children if child.name() == "tini"):
                    init.terminate()
                status = process.wait(60)
            require(status == 0, f"SIGTERM gave the status {status}:\n{log.read_text()}")


def check(work: Path, options: Namespace) -> None:
    require(os.geteuid() == 0, "building in a chroot needs root")
    buildah = _Buildah(options.store)
    if not options.no_build:
        base = options.base_image or _debian_base(buildah, work)
        buildah("build", f"--build-arg=BASE_IMAGE={base}", f"--tag={_IMAGE}", ROOT)
        passed("buildah builds the Dockerfile")
    config = json.loads(buildah("inspect", "--type=image", _IMAGE))["Docker"]["config"]
    require_known_variables(variable.partition("=")[0] for variable in config["Env"])
    name = buildah("from", "--pull-never", _IMAGE)
    try:
        container, root = _Container(buildah, name, config, work), Path(buildah("mount", name))
        _prepare(container, work)
        require(container.run("id", "-u") != "0", "the image runs as root")
        require(not any(root.glob("**/nvcc")), "the image has a CUDA toolkit")
        (work / "start").touch()
        refused("no usable GPU", lambda: container.run(*config["Entrypoint"], *config["Cmd"]))
        passed("with no GPU, it exits and says why")
        _check_serving(container, work)
        strays = "find", root, "-newer", work / "start", "-uid", config["User"].partition(":")[0]
        require(not (written := run(*strays)), f"these are outside the volumes:\n{written}")
        container.run("touch", "/var/tmp/planted")
        require("planted" in run(*strays), "a file planted outside the volumes was missed")
        passed("it is not root, and writes only to its volumes")
        _check_cuda_builds(container)
    finally:
        buildah("rm", name)


def _debian_base(buildah: _Buildah, work: Path) -> str:
    """For machines that reach package mirrors and no image registry. It trusts what this machine trusts."""
    require(shutil.which("debootstrap"), "install debootstrap, or give --base-image")
    root = work / "debian"
    run("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root)
    if trusted := ssl.get_default_verify_paths().cafile:
        shutil.copy(trusted, root / "usr/local/share/ca-certificates/host.crt")
        run("chroot", root, "update-ca-certificates")
    container = buildah("from", "scratch")
    buildah("add", container, root, "/")
    buildah("commit", "--rm", container, "localhost/debian:bookworm")
    shutil.rmtree(root)
    return "localhost/debian:bookworm"


def _prepare(container: _Container, work: Path) -> None:
    """Mounts credentials, the tests and pytest. The packages under test are the image's own."""
    mounted = container.mounts["/mnt"] = work / "mounted"
    shutil.copytree(ROOT / "tests", mounted / "tests")
    run(sys.executable, "-m", "pip", "install", "--target", mounted, "pytest")
    Authority(mounted).issue("server")
    (mounted / "tokens").write_text(f"ada:{secrets.token_hex(16)}\n")
    run("chmod", "-R", "a+rX", mounted)


def _check_serving(container: _Container, work: Path) -> None:
    variables = {
        "MIXWELL_DEVICE": "cpu",
        "MIXWELL_TOKEN_FILE": "/mnt/tokens",
        "MIXWELL_TLS_CERT": "/mnt/server.crt",
        "MIXWELL_TLS_KEY": "/mnt/server.key",
        "MIXWELL_PORT": "tcp://127.0.0.1:50051",
    }
    mounted, probe = container.mounts["/mnt"], container.config["Healthcheck"]["Test"][1:]
    login: Any = {
        "token": (mounted / "tokens").read_text().partition(":")[2],
        "tls": mounted / "authority.crt",
    }
    clusters = np.random.default_rng(0).normal([[[-9, 2]], [[7, 30]]], [1, 2], (2, 500, 2))
    with container.serving(**variables) as (address, health), mx.connect(address, **login) as mw:
        container.run(*probe, MIXWELL_HEALTH_LISTEN=health)
        refused("did not answer", lambda: container.run(*probe, MIXWELL_HEALTH_LISTEN=address))
        passed("its health check passes, and fails on the wrong port")
        fit = mw.fit_gmm(clusters.reshape(-1, 2), n_components=2, seed=0)
        means, kept = fit.means[np.argsort(fit.means[:, 0])], mw.upload(clusters).id
        require(np.allclose(means, clusters.mean(1), atol=1e-4), f"the fit's means are {means}")
    require(any(container.mounts["/var/cache/mixwell"].glob("**/*.kernel")), "the cache volume is empty")
    passed("it serves a fit on the CPU, with TLS and a token, and ends at SIGTERM")
    with container.serving(**variables) as (address, _), mx.connect(address, **login) as mw:
        require(np.array_equal(mw.data(kept).download(), clusters), "an upload changed across a restart")
    passed("its state survives a restart")


def _check_cuda_builds(container: _Container) -> None:
    tests = "/mnt/tests/kernels/test_cuda_builds.py", "-k", "not sm_80"
    flags = "-q", "--noconftest", "-p", "no:cacheprovider", "--import-mode=importlib"
    report = container.run("python", "-m", "pytest", *flags, *tests, PYTHONPATH="/mnt")
    passed(f"its NVRTC compiles every kernel for sm_90 ({report.splitlines()[-1]})")
