"""The KubeRay manifest agrees with the server, with Ray's command line and with itself."""

import re
import subprocess
from argparse import Namespace
from pathlib import Path

import pytest

import mixwell as mx
from deploy.checks.tools import require_known_variables
from tests.server.cluster.local import RAY, isolated_cluster

yaml = pytest.importorskip("yaml")
FOLDER = Path(__file__).parents[3] / "deploy/kuberay"
TEXT = (FOLDER / "mixwell.yaml").read_text()
OBJECTS = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(TEXT)}
CLUSTER = OBJECTS["RayCluster", "mixwell-ray"]["spec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]


def test_every_pod_has_this_release_the_quiet_settings_and_the_network_policy():
    require_known_variables(re.findall(r"MIXWELL_\w+", TEXT))
    assert f"ray=={CLUSTER['rayVersion']} " in (FOLDER / "Dockerfile").read_text()
    guarded = OBJECTS["NetworkPolicy", "mixwell-ray"]["spec"]["podSelector"]["matchLabels"]
    for group in *GROUPS, OBJECTS["Deployment", "mixwell-ray-server"]["spec"]:
        pod = group["template"]
        (container,) = pod["spec"]["containers"]
        assert container["image"] == f"mixwell-ray:{mx.__version__}"
        assert guarded.items() <= pod["metadata"]["labels"].items()
        settings = OBJECTS["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        assert settings["RAY_USAGE_STATS_ENABLED"] == "0"
        assert {"name": "RAY_AUTH_MODE", "value": "token"} in container["env"]
        volumes = {volume["name"] for volume in pod["spec"].get("volumes", ())}
        assert {mount["name"] for mount in container.get("volumeMounts", ())} == volumes


def test_the_deployment_check_passes_and_catches_the_faults_that_it_plants(tmp_path):
    pytest.importorskip("deploy.checks.kuberay").check(tmp_path, Namespace())


@pytest.mark.long
def test_ray_knows_every_flag():
    with isolated_cluster() as cluster:
        manual, _ = cluster.start(*RAY, "start", "--help", stdout=subprocess.PIPE, text=True).communicate()
    (server,) = OBJECTS["Deployment", "mixwell-ray-server"]["spec"]["template"]["spec"]["containers"]
    used = {name for group in GROUPS for name in group["rayStartParams"]}
    assert used | set(re.findall(r"--([\w-]+)", server["args"][0])) <= set(re.findall(r"--([\w-]+)", manual))
