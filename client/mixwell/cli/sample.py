"""`mixwell sample`."""

import contextlib
import json
import runpy
import sys
import traceback
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from mixwell.calls.samplers import SMC, AdaptiveNUTS
from mixwell.cli.cmdstan_csv import write_cmdstan_csv
from mixwell.cli.data_sets import DataFlags, DataSet, DataSets, read_sets
from mixwell.cli.remote import Remote
from mixwell.cli.sample_sets import FORMATS, TABLE_SUFFIXES, check_output, sample_sets
from mixwell.errors import InvalidArgumentError, MixwellError, ModelError
from mixwell.export import import_extra
from mixwell.frontends import from_stan
from mixwell.modeling.targets import Target
from mixwell.posterior import Posterior

_ROWS = 40


def _data_flag(meaning: str, metavar: str | None = None) -> Any:
    return typer.Option(help=meaning, metavar=metavar, rich_help_panel="Data files")


def sample(
    file: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A .stan program, or a .py file that defines `model`.")
    ],
    data: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DATA]...", help="Tables, each fitted in place of its data."),
    ] = None,
    stan_data: Annotated[
        list[Path] | None,
        typer.Option("--data", help="A Stan program's data, as JSON. Repeat it for a batch."),
    ] = None,
    include_paths: Annotated[
        list[Path] | None,
        typer.Option("--include-paths", help="A further folder for a Stan program's #include."),
    ] = None,
    chains: Annotated[int | None, typer.Option(help="By default 64 on a GPU and 4 on the CPU.")] = None,
    draws: Annotated[int | None, typer.Option(help="For each chain; by default 1,000 to 4,000.")] = None,
    warmup: Annotated[int | None, typer.Option(help="By default 1,000, or 500 with many chains.")] = None,
    thin: Annotated[int, typer.Option(help="Keep one draw in this many.")] = 1,
    variables: Annotated[str | None, typer.Option(help="Keep only these: a,b.")] = None,
    until_ess: Annotated[float | None, typer.Option(help="Sample until every ESS reaches this.")] = None,
    target_accept: Annotated[float, typer.Option(help="Raise it to remove divergences.")] = 0.8,
    seed: Annotated[int | None, typer.Option(help="By default a fresh one.")] = None,
    precision: Annotated[str, typer.Option(help="auto, float32 or float64.")] = "auto",
    output: Annotated[
        Path | None,
        typer.Option(help="Draws: .npz, .nc or CmdStan's .csv. Summary of DATA: .csv or .parquet."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Save densities and traces, as in trace.png.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    smc: Annotated[bool, typer.Option("--smc", help="Weigh separate modes, and give the evidence.")] = False,
    group_by: Annotated[str | None, _data_flag("One fit for each value of this column.")] = None,
    columns: Annotated[
        list[str] | None, _data_flag("As in y=sales, or X=1,a,b for a matrix.", "NAME=...")
    ] = None,
    index: Annotated[list[str] | None, _data_flag("Number a column's labels from 0.", "NAME=COLUMN")] = None,
    keep: Annotated[list[str] | None, _data_flag("Data that stay as MODEL.py has them.", "NAME")] = None,
    job: Annotated[str | None, _data_flag("Fetch the job that this command started earlier.", "ID")] = None,
    encoding: Annotated[str | None, _data_flag("Such as cp1251; by default found.")] = None,
    separator: Annotated[str | None, _data_flag("One character, or tab; by default found.")] = None,
    decimal: Annotated[str | None, _data_flag("The decimal mark; by default found.")] = None,
    header: Annotated[bool | None, _data_flag("Whether there is a row of names.")] = None,
    sheet: Annotated[str | None, _data_flag("Of a workbook; by default the one with numbers.")] = None,
    *,
    remote: Remote,
) -> None:
    """Sample a Stan program or a Python file's model, on its own data or on each file or group."""
    files, names = data or [], [name.strip() for name in variables.split(",")] if variables else None
    flags = DataFlags(
        group_by, columns or [], index or [], keep or [], encoding, separator, decimal, header, sheet
    )
    if is_stan := file.suffix.lower() == ".stan":
        files = [*files, *(stan_data or [])]
        if flags != DataFlags():
            raise InvalidArgumentError(
                "the flags for tables do not apply to a Stan program; give it JSON with --data"
            )
    elif stan_data or include_paths:
        raise InvalidArgumentError(
            "--data and --include-paths are for a .stan file; name tables after MODEL.py"
        )
    if not files and (job or flags != DataFlags()):
        raise InvalidArgumentError("the flags for data files need one; name it after MODEL.py")
    as_table = bool(files and not is_stan and output and output.suffix.lower() in TABLE_SUFFIXES)
    batch = len(files) > 1 or group_by is not None or job is not None or as_table
    if batch:
        _refuse_in_batch({"--thin": thin != 1, "--until-ess": until_ess, "--plot": plot, "--smc": smc})
        check_output(output, files)
    else:
        _check_outputs(output, plot)
    target = from_stan(file, include_paths=include_paths or (), seed=seed or 0) if is_stan else _load(file)
    sampler = SMC(target_accept=target_accept) if smc else AdaptiveNUTS(target_accept)
    if is_stan and not files:
        _require_stan_data(target)
    stale_dims = frozenset[str]()
    if files:
        sets = _stan_sets(target, files) if is_stan else read_sets(target, files, flags)
        if batch:
            settings: dict[str, Any] = {
                "chains": chains,
                "draws": draws,
                "warmup": warmup,
                "sampler": sampler,
            }
            settings |= {"variables": names or [], "seed": seed, "precision": precision}
            return sample_sets(sets, settings, remote, job, output, as_json)
        target, stale_dims = sets.only_target(), sets.stale_dims
    with remote.connect() as mw:
        posterior = mw.sample(
            target, chains, draws, warmup, sampler, seed=seed, precision=precision, thin=thin,
            variables=names, until_ess=until_ess,
        )  # fmt: skip
        coords = {dim: x for dim, x in posterior._labels.coords.items() if dim not in stale_dims}
        posterior._labels = replace(posterior._labels, coords=coords)
        if as_json:
            print(json.dumps(_as_json(posterior), indent=2))
        else:
            print_posterior(Console(markup=False, highlight=False), posterior)
        try:
            if output and output.suffix == ".nc":
                posterior.to_arviz().to_netcdf(output)
            elif output and output.suffix == ".csv":
                first, *others = write_cmdstan_csv(output, posterior, file.stem)
                print(f"wrote {first} to {others[-1].name}" if others else f"wrote {first}", file=sys.stderr)
            elif output:
                _save_arrays(output, posterior)
            if plot:
                posterior.plot().savefig(plot, dpi=120)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {error.filename or 'the output'}: {error}") from None
        posterior.delete()  # nothing more to load


def _require_stan_data(program: Any) -> None:
    if names := program.data_names:
        raise InvalidArgumentError(
            f"the program needs the data {', '.join(names)}; name a JSON file with --data"
        )


def _stan_sets(program: Any, files: list[Path]) -> DataSets:
    """A bad file is a set that holds its error."""
    sets = []
    for file in files:
        try:
            sets.append(DataSet(file, None, 0, program.with_data_from(file).translated()))
        except MixwellError as error:
            sets.append(DataSet(file, None, 0, error))
    return DataSets(sets, {}, [])


def _refuse_in_batch(flags: dict[str, Any]) -> None:
    for flag, given in flags.items():
        if given:
            raise InvalidArgumentError(
                f"{flag} is for a single fit; leave it out, or sample one file at a time"
            )


def _check_outputs(output: Path | None, plot: Path | None) -> None:
    """Before sampling, so that no work is lost."""
    for flag, path in ("--output", output), ("--plot", plot):
        suffixes = (".npz", ".nc", ".csv") if flag == "--output" else (".png", ".svg", ".pdf")
        if path and (path.suffix not in suffixes or not path.parent.is_dir()):
            kinds = " or ".join(suffixes)
            raise InvalidArgumentError(f"{flag} is {path}; name a {kinds} file in a folder that exists")
    if plot:
        import_extra("matplotlib", "plot").use("agg")
    if output and output.suffix == ".nc":
        for module in "arviz", "h5netcdf", "h5py":  # ArviZ 1 comes with nothing that writes netCDF
            import_extra(module, "arviz")


def _save_arrays(path: Path, posterior: Posterior) -> None:
    """np.savez would take a variable called "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in posterior.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _load(file: Path) -> Target:
    if not file.is_file():
        raise InvalidArgumentError(
            f"{file} is not a file; give the path of a Python file that defines `model`"
        )
    sys.path.insert(0, str(file.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # keeps --json's output clean
            names = runpy.run_path(str(file))
    except MixwellError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise ModelError(f"{place} did not run: {type(error).__name__}: {error}") from None
    targets = {name: value for name, value in names.items() if isinstance(value, Target)}
    if "model" not in targets and len(targets) != 1:
        raise ModelError(
            f"{file} defines {', '.join(targets) or 'no target'}; name the one to sample `model`, as in "
            "model = mixwell.Model(log_prob, params, data)"
        )
    return targets.get("model") or next(iter(targets.values()))


def _as_json(posterior: Posterior) -> dict[str, Any]:
    table = posterior.summary()
    summary = table.astype(object).where(np.isfinite(table), None).to_dict("index")
    facts: tuple[str, ...] = (
        "divergences",
        "warnings",
        "seed",
        "device",
        "precision",
        "path",
        "reparameterized",
    )
    facts += ("log_evidence", "log_evidence_error") * (posterior.log_evidence is not None)
    sizes = {"chains": posterior.num_chains, "draws": posterior.num_draws}
    return {"summary": summary, **sizes, **{name: getattr(posterior, name) for name in facts}}


def print_posterior(console: Console, posterior: Posterior, labels: list[str] | None = None) -> None:
    summary = posterior.summary()[list(FORMATS)]
    shown = (summary.set_axis(labels) if labels else summary).head(_ROWS)
    formatters = {name: pattern.format for name, pattern in FORMATS.items()}
    console.print(shown.to_string(formatters=formatters), soft_wrap=True)
    if len(summary) > _ROWS:
        console.print(f"{len(summary) - _ROWS:,} more rows are not shown; --json has them all.")
    seconds = posterior.warmup_seconds + posterior.sampling_seconds
    console.print(
        f"\n{posterior.num_chains:,} chains of {posterior.num_draws:,} draws in {seconds:.2f} s, "
        f"{posterior.divergences:,} divergences, seed {posterior.seed}\n"
        f"{posterior.precision}, {posterior.path}, on {posterior.device}"
    )
    if posterior.reparameterized:
        console.print(f"reparameterized: {', '.join(posterior.reparameterized)}")
    if posterior.log_evidence is not None:
        console.print(f"log evidence {posterior.log_evidence:.3f} ± {posterior.log_evidence_error:.2g}")
    for warning in posterior.warnings:
        console.print(f"warning: {warning}", style="yellow")
