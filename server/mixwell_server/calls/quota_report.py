"""Each owner's use of their quotas, for GetInfo and for Prometheus."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mixwell_server.calls.core import Core


class QuotaUse(NamedTuple):
    name: str
    used: int
    limit: int | None


def quota_uses(core: Core, owner: str) -> list[QuotaUse]:
    usage = core.registry.usage
    used = usage.used(owner)._asdict()
    sizes = [QuotaUse(name, used[name], limit) for name, limit in usage.limits().items()]
    jobs = QuotaUse("jobs", core.runner.unfinished(owner), usage.quotas.jobs)
    return [*(each for each in sizes if each.name != "disk" or core.store), jobs]


class QuotaCollector(Collector):
    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        used = GaugeMetricFamily("mixwell_quota_used", "What an owner holds.", labels=["owner", "quota"])
        for owner in self._core.registry.usage.owners():
            for each in quota_uses(self._core, owner):
                used.add_metric([owner, each.name], each.used)
        yield used
        limits = GaugeMetricFamily("mixwell_quota_limit", "What each owner may hold.", labels=["quota"])
        for each in quota_uses(self._core, ""):
            limits.add_metric([each.name], float("inf") if each.limit is None else each.limit)
        yield limits
