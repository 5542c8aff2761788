"""The deployment files agree with the server. deploy/check.py tries them with the real tools."""

import json
import re
from pathlib import Path

import pytest

import mixwell as mx
from deploy.checks.tools import CHART, Failure, require_known_variables
from tests.serving import running_server

ROOT = Path(__file__).parents[1]
ALERTS = (CHART / "monitoring/alerts.yaml").read_text()


def test_every_metric_and_label_of_the_dashboard_and_the_alerts_exists(tmp_path):
    with (
        running_server("--device", "cpu", "--state-dir", tmp_path) as server,
        mx.connect(server.address) as mw,
    ):
        mw.upload([1.0])
        with pytest.raises(mx.NotFoundError):
            mw.chains("none")
        samples = server.samples()
    panels = json.loads((CHART / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries += re.findall(r"expr:(.*?)\n +(?:for|labels):", ALERTS, re.DOTALL)
    assert len(queries) > len(panels)
    for query in queries:
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert len(selectors) == len(re.findall(r"\b(?:mixwell_|process_|up\b)", query)) > 0, query
        for name, selector in selectors:
            found = [sample.labels for sample in samples if sample.name == name]
            assert found or name == "up", name
            for label, value in re.findall(r'(\w+)="(.*?)"', selector):
                values = {labels.get(label) for labels in found}
                assert label == "job" or value in values or (label == "code" and None not in values), query


def test_every_alert_is_documented():
    documented = re.findall(r"\| `(Mixwell\w+)`", (ROOT / "docs/deployment.md").read_text())
    assert documented == re.findall(r"alert: (\w+)", ALERTS)


def test_the_files_set_only_variables_that_the_server_reads():
    for path in ROOT / "Dockerfile", CHART / "templates/deployment.yaml", *ROOT.glob("deploy/compose/*.yaml"):
        require_known_variables(re.findall(r"MIXWELL_\w+", path.read_text()))
    with pytest.raises(Failure):
        require_known_variables(["MIXWELL_PORT"])


def test_the_chart_and_compose_name_this_release():
    assert f'appVersion: "{mx.__version__}"' in (CHART / "Chart.yaml").read_text()
    assert f"/mixwell:{mx.__version__}\n" in (ROOT / "deploy/compose/compose.yaml").read_text()
