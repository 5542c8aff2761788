"""promtool checks the metrics and tests the alerts, and Prometheus answers the dashboard's queries."""

import json
import re
import shutil
from argparse import Namespace
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode

import numpy as np

import mixwell as mx
from deploy.checks.tools import (
    CHART,
    ROOT,
    Failure,
    Fault,
    background,
    free_address,
    passed,
    plant,
    refused,
    require,
    run,
    succeeds,
)
from tests.serving import eventually, fetch, running_server

TOOLS = "promtool", "prometheus"
_FILES = CHART / "monitoring"
_TESTS = ROOT / "deploy/checks/alerts.test.yaml"
_ALERT_FAULTS = (
    Fault("a comparison turned round", "alerts.yaml", "< 0.1", "> 0.1", "MixwellStateDiskLow"),
    Fault("a misspelt label", "alerts.yaml", 'code="UNAUTH', 'status="UNAUTH', "MixwellRefusedTokens"),
)
_PANEL_FAULTS = (
    Fault("a panel of an unknown metric", "dashboard.json", "em_rows_total", "em_row_total", "EM rows"),
    Fault("a panel that does not parse", "dashboard.json", "sum(rate(", "sum(rate((", "MCMC draws"),
)


def check(work: Path, options: Namespace) -> None:
    alerts = set(re.findall(r"alert: (\w+)", (_FILES / "alerts.yaml").read_text()))
    untested = alerts - set(re.findall(r'alertname="(\w+)"', _TESTS.read_text()))
    require(not untested, f"no test makes these alerts fire: {untested}")
    shutil.copytree(_FILES, work / "files")
    _test_alerts(work / "files")
    passed(f"promtool tests {len(alerts)} alerts")
    plant(_ALERT_FAULTS, _FILES, work, _test_alerts)

    flags = "--device", "cpu", "--state-dir", work / "state", "--log-level", "error"
    with running_server(*flags) as server, mx.connect(server.address) as mw:
        # Compose's own configuration, pointed at this server.
        config = (ROOT / "deploy/compose/prometheus.yaml").read_text().replace("15s", "1s")
        config_file, address = work / "files/prometheus.yaml", free_address()
        config_file.write_text(config.replace("mixwell:9464", server.metrics_url.split("/")[2]))
        run("promtool", "check", "config", config_file)
        settings = f"--config.file={config_file}", f"--storage.tsdb.path={work / 'series'}"
        with background(work / "prometheus.log", "prometheus", *settings, f"--web.listen-address={address}"):

            def worked_and_plotted() -> bool:
                _work(mw)
                return succeeds(lambda: _query_panels(address, _FILES))

            succeeds(lambda: eventually(worked_and_plotted, 60))
            passed(f"Prometheus has data for the dashboard's {_query_panels(address, _FILES)} queries")
            plant(_PANEL_FAULTS, _FILES, work, lambda folder: _query_panels(address, folder))
        page = server.metrics_page()
    run("promtool", "check", "metrics", stdin=page)
    passed("promtool checks a live server's metrics")
    misnamed = page.replace("mixwell_draws_total", "mixwell_drawsTotal")
    refused("snake_case", lambda: run("promtool", "check", "metrics", stdin=misnamed))
    passed("caught a misnamed metric")


def _test_alerts(folder: Path) -> None:
    run("promtool", "check", "rules", folder / "alerts.yaml")
    run("promtool", "test", "rules", shutil.copy(_TESTS, folder))


def _work(mw: mx.Connection) -> None:
    """Something for each panel that hides idle series."""
    mw.upload(np.zeros(10))
    try:
        mw.chains("none")
    except mx.NotFoundError:
        return


def _query_panels(address: str, folder: Path) -> int:
    panels = json.loads((folder / "dashboard.json").read_text())["panels"]
    queries = [(panel["title"], target["expr"]) for panel in panels for target in panel.get("targets", ())]
    for title, query in queries:
        query = query.replace("$__rate_interval", "5m").replace("$instance", ".*")
        try:
            reply = json.loads(fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}"))
        except HTTPError as error:
            raise Failure(f"the query of {title!r} is refused: {error.read().decode()}") from None
        require(reply["data"]["result"], f"the panel {title!r} has no data: {query}")
    return len(queries)
