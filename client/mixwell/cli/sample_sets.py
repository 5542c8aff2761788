"""`mixwell sample` on many data sets: one job, and one summary of it."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mixwell.calls.jobs import Job
from mixwell.cli.data_sets import DataSet, DataSets
from mixwell.cli.remote import Remote
from mixwell.cli.table_text import as_cell_text, say
from mixwell.connection import Connection
from mixwell.errors import InvalidArgumentError, MixwellError
from mixwell.modeling.targets import Target
from mixwell.posterior import Posterior

TABLE_SUFFIXES = (".csv", ".parquet")
FORMATS = {
    "mean": "{:.4g}", "sd": "{:.3g}", "q5": "{:.4g}", "q95": "{:.4g}", "mcse_mean": "{:.2g}",
    "ess_bulk": "{:,.0f}", "ess_tail": "{:,.0f}", "r_hat": "{:.3f}",
}  # fmt: skip
_ROWS = 200
_WARNED_SETS = 10

Outcome = tuple[DataSet, Posterior | MixwellError]


def check_output(output: Path | None, files: list[Path]) -> None:
    """Before sampling, so that no work is lost."""
    if not output:
        return
    if output.suffix.lower() not in TABLE_SUFFIXES or output.is_dir() or not output.parent.is_dir():
        raise InvalidArgumentError(
            f"--output is {output}; for the summary of many fits, name a .csv or .parquet file in a folder "
            "that exists"
        )
    if output.exists() and any(file.exists() and file.samefile(output) for file in files):
        raise InvalidArgumentError(f"--output is {output}, which is an input; name another file")


def sample_sets(
    data: DataSets,
    settings: dict[str, Any],
    remote: Remote,
    job_id: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """The job is deleted only once its results are out, so an interrupted command can fetch it again."""
    if job_id and not remote.address:
        raise InvalidArgumentError(
            "--job needs the --address of its server; a private one ends with its command"
        )
    data.print_notes()
    targets = [each.target for each in data.sets if not isinstance(each.target, MixwellError)]
    if not targets:
        raise InvalidArgumentError(
            f"none of the {len(data.sets):,} data sets can be fitted: {data.sets[0].target}"
        )
    with remote.connect() as mw:
        job = (
            _earlier_job(mw, job_id, len(targets)) if job_id else mw.submit_sample_batch(targets, **settings)
        )
        if remote.address and not job_id:
            print(f"if this command is cut off, repeat it with --job {job.id}", file=sys.stderr, flush=True)
        results = iter(job.result())
        outcomes = [(x, x.target if isinstance(x.target, MixwellError) else next(results)) for x in data.sets]
        summary = _summary(job, outcomes, from_draws=bool(settings["variables"]))
        notes = _lacking(outcomes, settings["variables"])
        for note in notes:
            print(note, file=sys.stderr)
        if as_json:
            report = {"fits": list(map(_report, outcomes)), "seed": job.seed}
            print(json.dumps(report | {"levels": data.levels, "warnings": data.notes + notes}, indent=2))
        else:
            _print(summary, outcomes, job.seed)
        if output:
            _save(summary, output)
        job.delete()
    if failed := sum(isinstance(result, MixwellError) for _, result in outcomes):
        sys.exit(f"error: {failed:,} of {len(outcomes):,} fits failed; each one's cause is in the output")


def _earlier_job(mw: Connection, job_id: str, count: int) -> Job:
    job = mw.job(job_id)
    if (total := job.status().total) != count:
        raise InvalidArgumentError(
            f"--job names a job of {total:,} fits, and these files give {count:,}; repeat the command that "
            "started it, with the same files"
        )
    return job


def _lacking(outcomes: list[Outcome], variables: list[str]) -> list[str]:
    """The client computes some values from the draws, such as a Stan program's random quantities."""
    names = dict.fromkeys(
        name
        for data, result in outcomes
        if isinstance(result, Posterior) and isinstance(data.target, Target)
        for name in data.target._afterwards().only(variables).names
        if name not in result.shapes
    )
    note = (
        f"the summary lacks {', '.join(names)}, which need the draws; name them in --variables of a new job"
    )
    return [note] if names else []


def _summary(job: Job, outcomes: list[Outcome], from_draws: bool) -> Any:
    """A row for each set and coordinate. Only columns that tell the sets apart name them."""
    import pandas

    sets = [data for data, _ in outcomes]
    sent = [outcome for outcome in outcomes if not isinstance(outcome[0].target, MixwellError)]
    fits = {entry: result for entry, (_, result) in enumerate(sent) if isinstance(result, Posterior)}
    if from_draws and fits:  # only their own summaries have what the client computed
        tables = {entry: fit.summary(labels=False) for entry, fit in fits.items()}
        frame = pandas.concat(tables, names=["entry", "variable"]).reset_index()
    else:
        frame = job.summary().reset_index()
    owners = [sent[entry][0] for entry in frame.pop("entry")]
    grouped = any(each.group is not None for each in sets)
    if grouped:
        frame.insert(0, "group", [each.group for each in owners])
    if not grouped or len({each.file for each in sets}) > 1:
        frame.insert(0, "file", [str(each.file) for each in owners])
    return frame


def _report(outcome: Outcome) -> dict[str, Any]:
    data, result = outcome
    report: dict[str, Any] = {"file": str(data.file)} | ({} if data.group is None else {"group": data.group})
    if isinstance(result, MixwellError):
        return report | {"error": str(result)}
    table = result.summary()
    report |= {"rows": data.rows, "chains": result.num_chains, "draws": result.num_draws}
    report["summary"] = table.astype(object).where(np.isfinite(table), None).to_dict("index")
    return report | {name: getattr(result, name) for name in ("divergences", "warnings", "precision")}


def _title(data: DataSet) -> str:
    return str(data.file) if data.group is None else f"{data.file}: {data.group}"


def _print(summary: Any, outcomes: list[Outcome], seed: int) -> None:
    fits = [(data, result) for data, result in outcomes if isinstance(result, Posterior)]
    if fits:
        shown = summary[[*(x for x in ("file", "group", "variable") if x in summary), *FORMATS]].head(_ROWS)
        say(shown.to_string(index=False, formatters={name: x.format for name, x in FORMATS.items()}))
        if len(summary) > _ROWS:
            say(f"{len(summary) - _ROWS:,} more rows are not shown; --output and --json have them all.")
        first = fits[0][1]
        say(
            f"\n{len(fits):,} fits, each {first.num_chains:,} chains of {first.num_draws:,} draws, "
            f"seed {seed}, on {first.device}"
        )
    warned = [(data, fit) for data, fit in fits if fit.warnings]
    for data, fit in warned[:_WARNED_SETS]:
        say("\n".join(f"warning: {_title(data)}: {warning}" for warning in fit.warnings))
    if len(warned) > _WARNED_SETS:
        say(f"{len(warned) - _WARNED_SETS:,} more fits have warnings; --json has them all.")
    for data, result in outcomes:
        if isinstance(result, MixwellError):
            say(f"error: {_title(data)}: {str(result).removeprefix(f'{data.file}: ')}")


def _save(summary: Any, path: Path) -> None:
    try:
        if path.suffix.lower() == ".parquet":
            summary.to_parquet(path, index=False)
            return
        texts = {x: summary[x].map(as_cell_text) for x in ("file", "group", "variable") if x in summary}
        summary.assign(**texts).to_csv(path, index=False, encoding="utf-8-sig", errors="backslashreplace")
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error}") from None
