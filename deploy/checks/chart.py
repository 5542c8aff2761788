"""The chart against a real API server, in a namespace that enforces the restricted security level."""

import base64
import contextlib
import json
import re
import secrets
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deploy.checks.tools import (
    CHART,
    ROOT,
    Fault,
    background,
    free_address,
    passed,
    plant,
    refused,
    require,
    require_known_variables,
    run,
    succeeds,
)
from mixwell_server.access.tokens import parse_tokens
from tests.authority import Authority
from tests.serving import eventually

TOOLS = "helm", "kubectl", "kube-apiserver", "etcd", "openssl", "promtool"
_VALUES = {
    "the defaults": "logLevel=info",
    "everything on": "tls.secret=own,tls.clientCaSecret=clients,ttl=30d,runtimeClassName=nvidia,"
    "monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.a=b,"
    "persistence.storageClass=fast,service.type=LoadBalancer,service.annotations.a=b,podAnnotations.a=b,"
    "nodeSelector.a=b,tolerations[0].key=a,image.pullSecrets[0].name=a,"
    "extraEnv[0].name=MIXWELL_LOG_FORMAT,extraEnv[0].value=text",
    "an open CPU server": "device=cpu,auth.owners=null,auth.allowUnauthenticated=true,"
    "persistence.enabled=false,resources=null",
    "a Secret and a claim of one's own": "auth.existingSecret=own,persistence.existingClaim=own",
}
_POD, _SERVICES = "templates/deployment.yaml", "templates/services.yaml"
_FAULTS = (
    Fault("a misspelt field", _POD, "readOnlyRootFilesystem", "readOnlyRootFileSystem", "unknown field"),
    Fault("privilege escalation", _POD, "Escalation: false", "Escalation: true", "PodSecurity"),
    Fault("half a GPU", _POD, ".Values.gpuResource 1", ".Values.gpuResource 0.5", "must be an integer"),
    Fault("a mount with no volume", _POD, "- name: tmp", "- name: temp", "Not found"),
    Fault("a probe of the TLS port", _POD, "{port: 50052}", "{port: 50051}", "health port"),
    Fault("an unknown variable", _POD, "MIXWELL_TOKEN_FILE", "MIXWELL_TOKENS", "MIXWELL_TOKENS"),
    Fault("a file outside the mounts", _POD, "/tls/tls.key", "/ssl/tls.key", "MIXWELL_TLS_KEY"),
    Fault("a Service to no port", _SERVICES, "targetPort: grpc", "targetPort: rpc", "leads nowhere"),
    Fault("a monitor of no Service", _SERVICES, "component: metrics", "component: stats", "ServiceMonitor"),
)


class _Cluster:
    def __init__(self, config: Path) -> None:
        self._config = f"--kubeconfig={config}"
        self._cache = f"--cache-dir={config.with_name('cache')}"

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return run("kubectl", self._config, self._cache, *arguments, stdin=stdin)

    def helm(self, *arguments: object) -> str:
        return run("helm", self._config, *arguments)

    def dry_run(self, manifests: str) -> Any:
        strictly = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        return json.loads(self.kubectl("apply", *strictly, "--output=json", "--filename=-", stdin=manifests))


def check(work: Path, options: Namespace) -> None:
    with _cluster(work) as cluster:
        for name, values in _VALUES.items():
            _check_release(cluster, CHART, values)
            passed(f"server-side dry run with {name}")
        plant(_FAULTS, CHART, work, lambda chart: _check_release(cluster, chart, _VALUES["everything on"]))
        for values, symptom in ("auth.owners=null", "no authentication"), ("tls.secrets=a", "secrets"):
            refused(symptom, lambda values=values: cluster.helm("template", CHART, "--set", values))
        passed("no authentication and a misspelt value are refused")
        _check_upgrade(cluster)
        passed("an upgrade keeps the tokens, and uninstalling keeps the volume")


@contextlib.contextmanager
def _cluster(work: Path) -> Iterator[_Cluster]:
    store, peers, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    authority, token = Authority(work), secrets.token_hex(16)
    cert, key = authority.issue("api")
    (work / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [
            {
                "name": "c",
                "cluster": {"server": f"https://{api}", "certificate-authority": str(authority.cert)},
            }
        ],
        "users": [{"name": "c", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "team"}}],
    }
    (work / "config").touch(0o600)
    (work / "config").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "c", **config})
    )
    etcd = (
        "etcd", f"--data-dir={work / 'etcd'}", f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}",
    )  # fmt: skip
    server = (
        "kube-apiserver", f"--etcd-servers={store}", "--bind-address=127.0.0.1",
        f"--secure-port={api.partition(':')[2]}", "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none", f"--tls-cert-file={cert}", f"--tls-private-key-file={key}",
        f"--token-auth-file={work / 'users.csv'}", "--authorization-mode=RBAC",
        f"--service-account-key-file={cert}", f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://{api}", "--service-cluster-ip-range=10.96.0.0/24",
    )  # fmt: skip
    cluster = _Cluster(work / "config")
    log = work / "kube-apiserver.log"
    with background(work / "etcd.log", *etcd), background(log, *server) as process:

        def ready() -> bool:
            require(process.poll() is None, f"kube-apiserver ended:\n{log.read_text()[-2000:]}")
            return succeeds(lambda: cluster.kubectl("get", "--raw=/readyz"))

        eventually(ready, 120)
        cluster.kubectl("create", "namespace", "team")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("label", "namespace", "team", *levels)
        cluster.kubectl("create", "serviceaccount", "default")  # no controller runs to make it
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        cluster.kubectl("create", "--filename=-", stdin=json.dumps({**runtime, "handler": "nvidia"}))
        cluster.kubectl("create", "--filename", Path(__file__).with_name("operator-kinds.yaml"))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


def _check_release(cluster: _Cluster, chart: Path, values: str) -> None:
    cluster.helm("lint", "--strict", "--kube-version=1.27.0", chart, "--set", values)
    objects = cluster.dry_run(cluster.helm("template", "lab", chart, "--set", values))["items"]

    def of_kind(kind: str) -> list[Any]:
        return [found for found in objects if found["kind"] == kind]

    # Pod security only warns about a Deployment. It is enforced on the pod.
    pod = of_kind("Deployment")[0]["spec"]["template"]
    pod["metadata"]["name"] = "lab"
    cluster.dry_run(json.dumps({"apiVersion": "v1", "kind": "Pod", **pod}))

    (container,) = pod["spec"]["containers"]
    _check_container(container)
    for service in of_kind("Service"):
        selects = service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        targets = {port["targetPort"] for port in service["spec"]["ports"]}
        leads = selects and targets <= {port["name"] for port in container["ports"]}
        require(leads, f"the Service {service['metadata']['name']} leads nowhere")
    for monitor in of_kind("ServiceMonitor"):
        ports = [
            port["name"]
            for service in of_kind("Service")
            for port in service["spec"]["ports"]
            if monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        ]
        require(ports == [monitor["spec"]["endpoints"][0]["port"]], "the ServiceMonitor finds no port")
    for rules in of_kind("PrometheusRule"):
        run("promtool", "check", "rules", "/dev/stdin", stdin=json.dumps(rules["spec"]))


def _check_container(container: Any) -> None:
    """What the API server cannot know: that the pod suits the image and the server."""
    listens = dict(re.findall(r"MIXWELL_(\w*)LISTEN=\S+:(\d+)", (ROOT / "Dockerfile").read_text()))
    in_image = {prefix.lower().strip("_") or "grpc": int(port) for prefix, port in listens.items()}
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    require(ports == in_image, f"the pod's ports are {ports}, and the image's {in_image}")
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        require(container[probe]["grpc"]["port"] == ports["health"], f"{probe} misses the health port")
    variables = {variable["name"]: variable.get("value", "") for variable in container["env"]}
    require_known_variables(variables)
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    for name, value in variables.items():
        require(not value.startswith("/") or value.rpartition("/")[0] in mounts, f"{name} is not in a mount")
    gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu")
    require(gpus == {"cuda": "1", "cpu": None}[variables["MIXWELL_DEVICE"]], f"the GPU limit is {gpus}")
    require(container["securityContext"].get("readOnlyRootFilesystem"), "the root file system is writable")


def _check_upgrade(cluster: _Cluster) -> None:
    def tokens() -> dict[bytes, str]:
        secret = json.loads(cluster.kubectl("get", "secret", "lab-mixwell-tokens", "--output=json"))
        return parse_tokens(base64.b64decode(secret["data"]["tokens"]))

    cluster.helm("install", "lab", CHART, "--set", "auth.owners={ada,bob}")
    before = tokens()
    cluster.kubectl("patch", "secret", "lab-mixwell-tokens", "--patch", '{"data": {"bob.token": null}}')
    cluster.helm("upgrade", "lab", CHART, "--set", "auth.owners={ada,bob,cyd}")
    after = tokens()
    kept = [owner for digest, owner in before.items() if after.get(digest) == owner]
    require(kept == ["ada"] and list(after.values()) == ["ada", "bob", "cyd"], f"the upgrade kept {kept}")
    cluster.helm("uninstall", "lab")
    claim = json.loads(cluster.kubectl("get", "persistentvolumeclaim", "lab-mixwell", "--output=json"))
    require("deletionTimestamp" not in claim["metadata"], "uninstalling deletes the volume")
