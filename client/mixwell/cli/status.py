"""`mixwell status` and `mixwell jobs`."""

import contextlib
import json
from collections import Counter
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Annotated, Any

import typer

from mixwell.calls.jobs import JobStatus
from mixwell.cli.remote import Remote
from mixwell.connection import Connection, Quota
from mixwell.errors import DataLossError, NotFoundError

# Where `mixwell serve` listens. A private server would have nothing to report.
_DEFAULT_ADDRESS = "127.0.0.1:50051"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(as_json: AsJson = False, *, remote: Remote) -> None:
    """Describe a running server, and what you hold on it. Fails if it does not answer."""
    with remote.connect(_DEFAULT_ADDRESS) as mw:
        info, resources = mw.info(), Counter(resource.kind for resource in mw.resources())
        states = Counter(job["state"] for job in _jobs(mw))
    if as_json:
        print(json.dumps({"address": mw.address, **asdict(info), "resources": resources, "jobs": states}))
        return
    expiry = f", and expires after {_duration(info.ttl_seconds)} without use" if info.ttl_seconds else ""
    rows = {
        "server": f"{mw.address}, Mixwell {info.version}, up for {_duration(info.uptime_seconds)}",
        "device": info.device,
        "memory": f"{info.free_memory / 2**30:,.1f} of {info.total_memory / 2**30:,.1f} GiB free",
        "state": ("on disk" if info.durable else "in memory only") + expiry,
        "owner": info.owner,
        "resources": _counted(resources),
        "jobs": _counted(states),
        **{f"{quota.name} quota": _use_of(quota) for quota in info.quotas},
    }
    _print_rows(list(rows.items()))


def jobs(
    cancel: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Stop this job first. Its finished fits are kept.")
    ] = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """List your jobs on a running server, oldest first."""
    with remote.connect(_DEFAULT_ADDRESS) as mw:
        for job in [mw.job(id) for id in cancel or ()]:  # a wrong id cancels none
            job.cancel()
        found = _jobs(mw)
    if as_json:
        print(json.dumps(found))
    elif found:
        _print_rows([("id", "state", "done", "failed", "submitted", ""), *map(_row, found)])
    else:
        print("no jobs")


def _jobs(mw: Connection) -> list[dict[str, Any]]:
    found = []
    for resource in mw.resources("job"):
        with contextlib.suppress(NotFoundError):  # deleted since it was listed
            try:
                progress = mw.job(resource.id).status()
            except DataLossError as error:
                progress = JobStatus("damaged", 0, 0, 0, str(error))
            found.append({"id": resource.id, **asdict(progress), "create_time": resource.create_time})
    return found


def _row(job: dict[str, Any]) -> tuple[str, ...]:
    submitted = datetime.fromtimestamp(job["create_time"]).isoformat(" ", "seconds")
    done, cause = f"{job['done']:,}/{job['total']:,}", job["error"].partition("\n")[0]
    return job["id"], job["state"], done, f"{job['failed']:,}", submitted, cause


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) or "none"


def _use_of(quota: Quota) -> str:
    if quota.name == "jobs":
        return f"{quota.used:,} unfinished, of {quota.limit:,}"
    return f"{_size(quota.used)} used, " + ("no limit" if quota.limit is None else f"of {_size(quota.limit)}")


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _print_rows(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
