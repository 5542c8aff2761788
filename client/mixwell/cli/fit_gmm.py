"""`mixwell fit-gmm`."""

import csv
import itertools
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from mixwell.calls.gmm import GMM
from mixwell.calls.mixture_prior import MixturePrior
from mixwell.cli.ellipses import MOST_PANELS, save_plot
from mixwell.cli.remote import Remote
from mixwell.cli.table_text import as_cell_text, check_choices, say
from mixwell.connection import Connection
from mixwell.errors import InvalidArgumentError, MixwellError
from mixwell.export import import_extra
from mixwell.progress import progress_bar
from mixwell.tables.reader import ReadOptions, Table, read_table


@dataclass
class _Part:
    """The rows of one fit: a file, or one group in it. A file that cannot be read has only an error."""

    file: Path
    table: Table | None
    group: str | None
    rows: NDArray[np.int64]
    result: GMM | MixwellError | None = None

    @property
    def title(self) -> str:
        return str(self.file) if self.group is None else f"{self.file}: {self.group}"

    def values(self) -> NDArray[Any]:
        assert self.table
        return self.table.values if len(self.rows) == len(self.table.values) else self.table.values[self.rows]

    def weights(self) -> NDArray[Any] | None:
        return None if not self.table or self.table.weights is None else self.table.weights[self.rows]

    def frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.values(), columns=self.table and self.table.columns, copy=False)


def fit_gmm(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="CSV or TSV (also compressed), Excel, Parquet or .npy."),
    ],
    k: Annotated[str, typer.Option("-k", "--components", help="3; or 1-6 or 2,4,8 to choose by BIC.")],
    columns: Annotated[str | None, typer.Option(help="Fit these: a,b. By default, all measurements.")] = None,
    covariance_type: Annotated[str, typer.Option(help="full, tied, diag, spherical, or several.")] = "full",
    group_by: Annotated[str | None, typer.Option(help="One fit for each value of this column.")] = None,
    weights: Annotated[str | None, typer.Option(help="A column of row weights.")] = None,
    missing: Annotated[str, typer.Option(help="Rows with gaps: drop, marginalize or error.")] = "drop",
    n_init: Annotated[int | None, typer.Option(help="Starts; by default up to 32.")] = None,
    max_iter: Annotated[int | None, typer.Option(help="By default 1,000.")] = None,
    tol: Annotated[float | None, typer.Option(help="By default 1e-7.")] = None,
    reg_covar: Annotated[float | None, typer.Option(help="Add this to each variance.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default a fresh one.")] = None,
    labels: Annotated[Path | None, typer.Option(help="Write each row's component to a CSV file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save the fitted ellipses, as in fit.png.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    encoding: Annotated[str | None, typer.Option(help="Such as cp1251; by default found.")] = None,
    separator: Annotated[str | None, typer.Option(help="One character, or tab; by default found.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark; by default found.")] = None,
    header: Annotated[bool | None, typer.Option(help="Whether there is a row of names.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Of a workbook; by default the one with numbers.")] = None,
    bayesian: Annotated[bool, typer.Option("--bayesian", help="Let the fit empty spare components.")] = False,
    weight_prior: Annotated[
        str | None, typer.Option(help="dirichlet_process or dirichlet_distribution.")
    ] = None,
    concentration: Annotated[
        float | None, typer.Option(help="Of the weight prior; by default 1 / k.")
    ] = None,
    *,
    remote: Remote,
) -> None:
    """Fit a Gaussian mixture to a table, or one to each file or group."""
    separator = "\t" if separator in ("tab", "\\t") else separator
    counts = _counts(k)
    check_choices(missing, separator, decimal)
    _check_outputs(files, labels, plot)
    names = next(csv.reader([columns], skipinitialspace=True), None) if columns else None
    reading = ReadOptions(
        names, group_by, weights, missing, encoding, separator, decimal, header, sheet=sheet
    )
    batch = len(files) > 1 or group_by is not None
    parts = [part for file in files for part in _parts(file, reading, alone=len(files) == 1)]
    options: dict[str, Any] = {
        "n_components": counts,
        "covariance_type": [kind.strip() for kind in covariance_type.split(",")],
        "missing": "marginalize" if missing == "marginalize" else "error",
        "n_init": n_init,
        "max_iter": max_iter,
        "tol": tol,
        "reg_covar": reg_covar,
        "seed": seed,
    }
    if bayesian or weight_prior or concentration is not None:
        options["prior"] = MixturePrior(weight_prior or MixturePrior.weights, concentration)
    with remote.connect() as mw:
        _fit([part for part in parts if part.table], mw, options)
        if not batch and isinstance(parts[0].result, MixwellError):
            raise type(parts[0].result)(f"{files[0]}: {parts[0].result}")
        if as_json:
            print(json.dumps({"fits": list(map(_report, parts))} if batch else _report(parts[0]), indent=2))
        else:
            _print_parts(parts)
        try:
            if labels:
                _write_labels(labels, parts, len(files) > 1, group_by)
            if plot:
                _plot(plot, parts)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {error.filename or 'the output'}: {error}") from None
    if failed := sum(isinstance(part.result, MixwellError) for part in parts):
        sys.exit(f"error: {failed:,} of {len(parts):,} fits failed; each one's cause is in the output")


def _counts(text: str) -> list[int]:
    counts: list[int] = []
    for item in text.split(","):
        span = re.fullmatch(r"\s*([1-9]\d{0,3})(?:(?:-|\.\.|:)([1-9]\d{0,3}))?\s*", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise InvalidArgumentError(
                f"-k is {text!r}; give a number such as 3, or choices such as 1-6 or 2,4,8"
            )
        counts += range(int(span[1]), int(span[2] or span[1]) + 1)
    return counts


def _check_outputs(files: list[Path], labels: Path | None, plot: Path | None) -> None:
    """Before fitting, so that no work is lost."""
    for flag, path in ("--labels", labels), ("--plot", plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InvalidArgumentError(f"{flag} is {path}; name a file in a folder that exists")
        if path and path.exists() and any(file.exists() and file.samefile(path) for file in files):
            raise InvalidArgumentError(f"{flag} is {path}, which is an input; name another file")
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InvalidArgumentError(f"--plot is {plot}; name a .png, .svg or .pdf file")
        import_extra("matplotlib", "plot")


def _parts(file: Path, reading: ReadOptions, alone: bool) -> list[_Part]:
    try:
        table = read_table(file, reading)
    except InvalidArgumentError as error:
        if alone:
            raise
        return [_Part(file, None, None, np.arange(0), error)]
    if table.groups is None:
        return [_Part(file, table, None, np.flatnonzero(table.used))]
    members: dict[str, list[int]] = {group: [] for group in table.groups if group}
    for row in np.flatnonzero(table.used).tolist():
        members[table.groups[row]].append(row)
    return [_Part(file, table, group, np.array(rows, np.int64)) for group, rows in members.items()]


def _fit(parts: list[_Part], mw: Connection, options: dict[str, Any]) -> None:
    if not parts:
        return
    weights = [part.weights() for part in parts]
    job = mw.submit_gmm_batch([part.frame() for part in parts], sample_weight=weights, **options)
    try:
        with progress_bar("fitting", len(parts), None) as show:
            for status in job.watch():
                show(status.done, f"{status.failed:,} failed" if status.failed else "")
        for part, result in zip(parts, job.result(), strict=True):
            part.result = result
    finally:
        job.delete()


def _report(part: _Part) -> dict[str, Any]:
    report: dict[str, Any] = {"file": str(part.file)} | ({} if part.group is None else {"group": part.group})
    gmm, table = part.result, part.table
    if not isinstance(gmm, GMM) or table is None:
        return report | {"error": str(gmm)}
    report |= {name: getattr(gmm, name).tolist() for name in ("weights", "means", "covariances")}
    report |= {"rows": len(part.rows), "columns": table.columns, "columns_left_out": table.left_out}
    facts = "log_likelihood", "bic", "n_components", "covariance_type", "converged", "iterations", "seed"
    report |= {name: getattr(gmm, name) for name in (*facts, "device", "precision", "path")}
    if gmm.counts is not None:
        report |= {"lower_bound": gmm.lower_bound, "counts": gmm.counts.tolist()}
    report["warnings"] = [*table.notes, *gmm.warnings]
    if part.group is None:
        report[f"{table.unit}s_left_out"] = table.positions[~table.used].tolist()
    if len(gmm._candidates) > 1:
        report["selection"] = json.loads(gmm.selection.to_json(orient="records"))
    return report


def _print_parts(parts: list[_Part]) -> None:
    import pandas as pd

    described, last = None, None
    for part in parts:
        table, gmm = part.table, part.result
        if table and table is not described:
            share = f"{table.used.sum():,} of {len(table.used):,} rows"
            say(f"{part.file}: {share}; columns {', '.join(table.columns)}")
            if table.left_out:
                reasons = (f"{name} ({why})" for name, why in table.left_out.items())
                say(f"columns left out: {', '.join(reasons)}")
            say("".join(f"{note}\n" for note in table.notes))
            described = table
        if not isinstance(gmm, GMM) or table is None:
            say(f"{part.title}: error: {gmm}\n" if table else f"error: {gmm}\n")
            continue
        if part.group is not None:
            say(f"{part.group}: {len(part.rows):,} rows")
        if len(gmm._candidates) > 1:
            say(gmm.selection.to_string(index=False, float_format="{:.2f}".format) + "\n")
        means = pd.DataFrame(np.column_stack([gmm.weights, gmm.means]), columns=["weight", *table.columns])
        if gmm.counts is not None:
            means.insert(1, "rows", gmm.counts.round(1), allow_duplicates=True)
        say(means.rename_axis(columns="component").to_string(float_format="{:.6g}".format))
        say(f"{gmm.covariance_type} covariances, log-likelihood {gmm.log_likelihood:.3f}, BIC {gmm.bic:.3f}")
        say("".join(f"warning: {warning}\n" for warning in gmm.warnings))
        last = gmm
    if last:
        precisions = sorted({part.result.precision for part in parts if isinstance(part.result, GMM)})
        say(f"seed {last.seed}, {' and '.join(precisions)}, on {last.device}")


def _write_labels(path: Path, parts: list[_Part], many_files: bool, group_by: str | None) -> None:
    """One line for each row of each table, in order. Rows that were left out have no label."""
    named = any(part.table and part.table.row_names for part in parts)
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        heading = ["file"] * many_files + ["row"] + ["name"] * named
        heading += [] if group_by is None else [as_cell_text(group_by)]
        writer.writerow([*heading, "label", "probability"])
        for _, grouped in itertools.groupby(parts, lambda part: id(part.table)):
            own = list(grouped)
            if (table := own[0].table) is None:
                continue
            count = len(table.used)
            labels, chances = np.full(count, "", object), np.full(count, "", object)
            for part in own:
                if isinstance(part.result, GMM):
                    shares = part.result.predict_proba(part.values())
                    labels[part.rows] = shares.argmax(1)
                    chances[part.rows] = shares.max(1).astype(float).round(6)
            fields: list[Any] = [[as_cell_text(str(own[0].file))] * count] * many_files + [
                range(1, count + 1)
            ]
            if named:
                fields.append(map(as_cell_text, table.row_names or [""] * count))
            if table.groups is not None:
                fields.append(map(as_cell_text, table.groups))
            writer.writerows(zip(*fields, labels, chances, strict=True))


def _plot(path: Path, parts: list[_Part]) -> None:
    fits = [(part, part.result, part.table) for part in parts if isinstance(part.result, GMM) and part.table]
    if len(fits) > MOST_PANELS:
        print(f"the plot shows the first {MOST_PANELS} of {len(fits):,} fits", file=sys.stderr)
    if panels := [(part.title, gmm, part.values(), table.columns) for part, gmm, table in fits[:MOST_PANELS]]:
        save_plot(path, panels)
