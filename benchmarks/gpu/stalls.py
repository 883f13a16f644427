"""How far a stall of 100 ms in a graph's first run moves the pretend GPU's profile. Exits with 1 at 10%."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.pretend_gpu.launches import DEVICE, Log, variables
from tests.serving.cluster import MILLRACE


def profile(**settings: object) -> dict[tuple[str, int], float]:
    """Each point of its curves, measured as a worker does when it joins."""
    command = [
        MILLRACE,
        "profile",
        "llama3.1-8b",
        "--quantize=q4_0",
        f"--device={DEVICE}",
        "--duration=1s",
        "--json",
    ]
    found = json.loads(
        subprocess.check_output(list(map(str, command)), env=os.environ | variables(hollow=1, **settings))
    )
    return {
        (curve, tokens): seconds for curve in ("decode", "prompt", "head") for tokens, seconds in found[curve]
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        log = Log(Path(folder) / "launches")
        runs = [profile(log=log.path), profile(), profile()]
        first_runs = [number for number, launch in enumerate(log.take(), 1) if launch.how == "direct"]
    usual = {point: statistics.median(run[point] for run in runs) for point in runs[0]}

    def moved(curves: dict[tuple[str, int], float]) -> float:
        return max(abs(curves.get(point, 0) / seconds - 1) for point, seconds in usual.items())

    stalled = [moved(profile(stall=number)) for number in first_runs]
    unstalled = [moved(profile()) for _ in range(5)]
    for name, moves in (
        (f"A stall in each of {len(stalled)} first runs", stalled),
        ("No stall, 5 times", unstalled),
    ):
        usual, worst = statistics.median(moves), max(moves)
        print(f"{name}: the point that moved most did so by {usual:.1%}, and {worst:.1%} at worst")
    return 0 if max(stalled) < 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
