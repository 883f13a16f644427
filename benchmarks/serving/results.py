"""Results as table rows and as a picture."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.serving.rig import Run

HEADER = "| Setting | Measured | Against | Result | Goal | |\n|---|---|---|---|---|---|"
# A row's floor lies this share short of its goal, which is more than the noise of a shared machine.
FLOOR_MARGIN = 0.25


@dataclass
class Row:
    setting: str
    measured: str
    against: str
    values: list[float]  # One for each round.
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    floor_margin: float = FLOOR_MARGIN  # Zero for a measure that has no noise to allow for.

    def is_within(self, margin: float) -> bool:
        value = statistics.median(self.values)
        return (self.at_least is None or value >= self.at_least * (1 - margin)) and (
            self.at_most is None or value <= self.at_most * (1 + margin)
        )

    @property
    def meets_goal(self) -> bool:
        return self.is_within(0)

    @property
    def meets_floor(self) -> bool:
        return self.is_within(self.floor_margin)

    def __str__(self) -> str:
        bounds = [f"{sign} {bound:g}" for sign, bound in (("≥", self.at_least), ("≤", self.at_most)) if bound]
        shortfall = "" if self.meets_goal else "MISSED" if self.meets_floor else "UNDER THE FLOOR"
        verdict = "; ".join(filter(None, [shortfall, self.note]))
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
    """The speed ratios with their ranges and goals."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [row for row in reversed(rows) if row.at_most is None and "tokens/s" in row.measured]
    if not shown:
        return
    figure = Figure(figsize=(9, 1 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        axes.barh(place, statistics.median(row.values), 0.6, color="#5b9bc4" if row.meets_goal else "#d9915b")
        axes.plot([min(row.values), max(row.values)], [place, place], color="#333")
        axes.annotate(f"  {statistics.median(row.values):.2f}", (max(row.values), place), va="center")
        if row.at_least:
            axes.plot([row.at_least] * 2, [place - 0.4, place + 0.4], color="#b3261e")
    axes.set_yticks(
        range(len(shown)), [f"{row.setting}\nagainst {row.against.split(':')[0]}" for row in shown]
    )
    axes.set_xlabel("Ratio of tokens/s (black: range; red: goal)")
    axes.margins(x=0.1, y=0.02)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "millrace"}):
        figure.savefig(path, metadata={"Date": None})
