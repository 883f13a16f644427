"""Results as table rows and as a picture."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.serving.rig import Run

HEADER = "| Setting | Measured | Against | Result | Target | |\n|---|---|---|---|---|---|"


@dataclass
class Row:
    setting: str
    measured: str
    against: str
    values: list[float]  # One for each round.
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def met(self) -> bool:
        value = statistics.median(self.values)
        return (self.at_least is None or value >= self.at_least) and (
            self.at_most is None or value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = [f"{sign} {bound:g}" for sign, bound in (("≥", self.at_least), ("≤", self.at_most)) if bound]
        verdict = "; ".join(filter(None, ["" if self.met else "MISSED", self.note]))
        cells = [
            self.setting,
            self.measured,
            self.against,
            spread(self.values, 2),
            ", ".join(bounds),
            verdict,
        ]
        return f"| {' | '.join(cells)} |"


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and the range if there is one."""
    middle = f"{statistics.median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def rates(runs: Sequence[Run]) -> list[float]:
    return [run.rate for run in runs]


def compare(
    setting: str,
    ours: Sequence[float],
    name: str,
    theirs: Sequence[float],
    at_least: float | None,
    note: str = "",
) -> Row:
    digits = 1 if min(theirs) < 30 else 0
    return Row(
        setting,
        f"{spread(ours, digits)} tokens/s",
        f"{name}: {spread(theirs, digits)}",
        ratios(ours, theirs),
        at_least,
        note=note,
    )


def cpu_note(runs: Sequence[Run]) -> str:
    seconds = sum(run.summary["duration_s"] for run in runs)
    front, client = sum(run.front_cpu_s for run in runs), sum(run.client_cpu_s for run in runs)
    return f"coordinator {front / seconds:.0%} of a core, client {client / seconds:.0%}"


def plot(rows: Sequence[Row], path: Path) -> None:
    """The speed ratios with their ranges and targets."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [row for row in reversed(rows) if row.at_most is None and "tokens/s" in row.measured]
    if not shown:
        return
    figure = Figure(figsize=(9, 1 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        axes.barh(place, statistics.median(row.values), 0.6, color="#5b9bc4" if row.met else "#d9915b")
        axes.plot([min(row.values), max(row.values)], [place, place], color="#333")
        axes.annotate(f"  {statistics.median(row.values):.2f}", (max(row.values), place), va="center")
        if row.at_least:
            axes.plot([row.at_least] * 2, [place - 0.4, place + 0.4], color="#b3261e")
    axes.set_yticks(
        range(len(shown)), [f"{row.setting}\nagainst {row.against.split(':')[0]}" for row in shown]
    )
    axes.set_xlabel("Ratio of tokens/s (black: range; red: target)")
    axes.margins(x=0.1, y=0.02)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "millrace"}):
        figure.savefig(path, metadata={"Date": None})
