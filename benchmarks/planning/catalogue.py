"""The catalogue's layer times against Helix's measured ones."""

import csv
import statistics
import tempfile
from bisect import bisect_left
from pathlib import Path

import tomllib

from benchmarks.planning.cases import HELIX, run

DEVICES = ("A100", "L4", "T4", "V100", "L4x2", "T4x2", "T4x4")
# Helix does not say what context its decode times were measured at; its batch limits assume this one.
CONTEXT_TOKENS = 1000


def interpolate(points: list[list[float]], tokens: float) -> float:
    above = min(max(bisect_left([x for x, _ in points], tokens), 1), len(points) - 1)
    (x0, y0), (x1, y1) = points[above - 1], points[above]
    return y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)


def median_errors(model: str) -> dict[str, tuple[float, float]]:
    """For each device, the median relative error over the rows of its decode and its prompt profile."""
    with tempfile.TemporaryDirectory() as folder:
        cluster, costs = Path(folder, "cluster.toml"), Path(folder, "costs.toml")
        cluster.write_text("".join(f'[[machines]]\ndevice = "{device}"\n' for device in DEVICES))
        run(
            "plan",
            cluster,
            "--model",
            model.replace("_", "-"),
            "--objective",
            "flow",
            "--time-limit",
            "0s",
            "--write-cluster",
            costs,
        )
        profiles = {
            machine["device"]: machine["profile"] for machine in tomllib.loads(costs.read_text())["machines"]
        }

    def error(device: str, phase: str, token_s: float) -> float:
        text = (HELIX / "profiles" / model / device.lower() / f"{phase}_bs2time.csv").read_text()
        rows = [
            (float(tokens), float(ms) / 1e3) for tokens, ms in csv.reader(text.split()) if float(tokens) > 0
        ]
        curve = profiles[device][phase]
        return statistics.median(
            abs((interpolate(curve, n) + n * token_s) / seconds - 1) for n, seconds in rows
        )

    return {
        device: (
            error(device, "decode", CONTEXT_TOKENS * profiles[device]["context_s_per_token"]),
            error(device, "prompt", 0),
        )
        for device in DEVICES
    }
