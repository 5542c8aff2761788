"""Prints a posterior's summary."""

from rich.console import Console

from mixwell.posterior import Posterior

_ROWS = 40
_FORMATS = {
    "mean": "{:.4g}", "sd": "{:.3g}", "q5": "{:.4g}", "q95": "{:.4g}", "mcse_mean": "{:.2g}",
    "ess_bulk": "{:,.0f}", "ess_tail": "{:,.0f}", "r_hat": "{:.3f}",
}  # fmt: skip


def print_posterior(console: Console, posterior: Posterior, labels: list[str] | None = None) -> None:
    summary = posterior.summary()[list(_FORMATS)]
    shown = (summary.set_axis(labels) if labels else summary).head(_ROWS)
    console.print(
        shown.to_string(formatters={name: f.format for name, f in _FORMATS.items()}), soft_wrap=True
    )
    if len(summary) > _ROWS:
        console.print(f"{len(summary) - _ROWS:,} more rows are not shown; --json has them all.")
    seconds = posterior.warmup_seconds + posterior.sampling_seconds
    console.print(
        f"\n{posterior.num_chains:,} chains of {posterior.num_draws:,} draws in {seconds:.2f} s, "
        f"{posterior.divergences:,} divergences, seed {posterior.seed}\n"
        f"{posterior.precision}, {posterior.path}, on {posterior.device}"
    )
    for warning in posterior.warnings:
        console.print(f"warning: {warning}", style="yellow")
