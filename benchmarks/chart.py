"""Draws docs/performance.svg from the tables of docs/performance.md: a bar for every row that has a ratio."""

import re
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
_WIN, _LOSS = "#2b6cb0", "#c53030"
_TICKS = 0.1, 1, 10, 100, 1000


@dataclass(frozen=True)
class Bar:
    section: str
    label: str
    text: str  # the ratio, as the page has it
    ratio: float


def bars(page: str) -> list[Bar]:
    """From the tables with the columns Case, Against and Ratio."""
    found, section, header = [], "", []
    for line in page.splitlines():
        if line.startswith("#"):
            section = line.lstrip("# ")
        cells = [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
        if not cells or not header:
            header = cells
        elif "Ratio" in header and cells[0] != "---":
            row = dict(zip(header, cells, strict=True))
            ratio = re.fullmatch(r"(?:over )?([\d.,]+)x", row["Ratio"])
            if not ratio:
                raise ValueError(f"write the ratio as 12x or over 12x, in: {line}")
            label = f"{row['Case']} / {row['Against']}"
            found.append(Bar(section, label, row["Ratio"], float(ratio[1].replace(",", ""))))
    return found


def _panel(axes: Axes, shown: list[Bar], limits: tuple[float, float]) -> None:
    drawn = axes.barh(
        range(len(shown)),
        [bar.ratio - 1 for bar in shown],
        left=1,
        height=0.7,
        color=[_WIN if bar.ratio >= 1 else _LOSS for bar in shown],
    )
    axes.bar_label(drawn, [bar.text for bar in shown], padding=3)
    axes.set(xscale="log", xlim=limits, ylim=(len(shown) - 0.5, -0.5))
    axes.set_yticks(range(len(shown)), [bar.label for bar in shown])
    axes.set_title(shown[0].section, x=0, ha="right", weight="bold", size=9, pad=2)
    axes.tick_params(which="both", length=0)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)


def draw(found: list[Bar], path: Path) -> None:
    sections = [[bar for bar in found if bar.section == name] for name in {x.section: 0 for x in found}]
    limits = min(bar.ratio for bar in found) / 3, max(bar.ratio for bar in found) * 3
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mixwell", "font.size": 8}):
        figure = Figure((9, 0.155 * len(found) + 0.25 * len(sections) + 0.4), layout="constrained")
        panels = figure.subplots(len(sections), sharex=True, height_ratios=list(map(len, sections)))
        for axes, shown in zip(panels, sections, strict=True):
            _panel(axes, shown, limits)
        ticks = [tick for tick in _TICKS if limits[0] < tick < limits[1]]
        panels[-1].set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        panels[-1].set_xlabel("Mixwell's speed over the peer's; losses in red")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(bars(PAGE.read_text()), CHART)
