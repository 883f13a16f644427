"""Measurements that do not rely on what the harvest manager says about itself."""

import math
import statistics
import time
from collections.abc import Iterable
from pathlib import Path


def cpu_seconds(processes: Iterable[int]) -> float:
    """Reads each process's CPU clock, whose id is what clock_getcpuclockid computes."""
    return sum(time.clock_gettime((~process << 3) | 2) for process in processes)


def descendants(process: int) -> list[int]:
    lists = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(word) for path in lists for word in path.read_text().split()]
    return children + [one for child in children for one in descendants(child)]


def increase(times: list[float], baselines: list[float]) -> str:
    """The mean increase over paired rounds, in percent, with its 95% interval."""
    ratios = [one / baseline - 1 for one, baseline in zip(times, baselines, strict=True)]
    student = 1.96 + 2.37 / (len(ratios) - 1) + 2.82 / (len(ratios) - 1) ** 2
    mean, margin = statistics.mean(ratios), student * statistics.stdev(ratios) / math.sqrt(len(ratios))
    return f"{100 * mean:.1f} ({100 * (mean - margin):.1f} to {100 * (mean + margin):.1f})"
