"""Measurements that do not rely on what the harvest manager says about itself."""

import math
import os
import statistics
import time
from collections.abc import Iterable
from pathlib import Path


def cpu_seconds(processes: Iterable[int]) -> float:
    """Reads each process's CPU clock, whose id is what clock_getcpuclockid computes."""
    return sum(time.clock_gettime((~process << 3) | 2) for process in processes)


def idle_seconds() -> float:
    """How long the cores that this thread may use have been idle, added up."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in cores) / os.sysconf("SC_CLK_TCK")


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
