"""Helix's published cases and figures, and the commands that run them."""

import json
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
HELIX = ROOT.parent / "shared" / "helix"
MILLRACE = ROOT / "build" / "bin" / "millrace"
OUTPUT = ROOT / "build" / "bench-plan"
# Helix plans for throughput, with 16-bit activations. `plan` assumes that only for Helix's own files.
AS_HELIX = ["--activations", 16, "--objective", "throughput"]
LENGTHS = ("--lengths", HELIX / "traces" / "azure_conv_lengths.csv")
PUBLISHED_WINDOW = ("--warmup", "60s", "--duration", "600s")

Json = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


def run(*arguments: object) -> Json:
    """The command's JSON with its wall time added, or nothing if it finds no plan."""
    start = time.monotonic()
    done = subprocess.run(
        [MILLRACE, *map(str, arguments), "--json"], capture_output=True, text=True, check=False
    )
    if done.returncode == 1 and arguments[0] == "plan":
        return {}
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return {**json.loads(done.stdout), "wall_s": time.monotonic() - start}


def two_at_a_time(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class Case:
    cluster: str
    model: str
    mix: str = "mix24"

    def __str__(self) -> str:
        return f"`{self.cluster}`, {self.model.split('_')[1].upper()}"

    @property
    def inputs(self) -> tuple[object, ...]:
        cluster = HELIX / "clusters" / f"{self.cluster}.ini"
        return (
            cluster,
            "--model",
            self.model.replace("_", "-"),
            "--profiles",
            HELIX / "profiles" / self.model,
        )

    @property
    def capacities(self) -> tuple[object, ...]:
        return ("--capacities", HELIX / "capacities" / f"{self.model}-{self.mix}.csv")

    def layout(self, method: str) -> Path:
        return HELIX / "layouts" / f"{self.cluster}-{self.model}" / f"{method}.ini"

    def flow(self, *options: object) -> Json:
        return run("plan", *self.inputs, *self.capacities, "--objective", "flow", *options)

    def simulate(self, layout: Path, *options: object) -> Json:
        return run("simulate", *self.inputs, *LENGTHS, "--plan", layout, *options)

    def served(self, layout: Path, *options: object) -> float:
        return float(self.simulate(layout, *options)["decode_tokens_per_s"])

    def served_as_published(self, layout: Path, policy: str = "helix", *options: object) -> float:
        return self.served(layout, *self.capacities, "--policy", policy, *PUBLISHED_WINDOW, *options)

    def helix_parts(self) -> list["Case"]:
        """Helix runs the 30B model on 24 machines as three clusters of one type each."""
        if self.layout("helix").exists():
            return [self]
        return [Case(f"{self.cluster}_{kind}", self.model) for kind in ("a100", "l4", "t4")]


SINGLE = Case("single24", "llama2_70b")
GEO = Case("geo24", "llama2_70b")
HETERO = Case("hetero42", "llama2_70b", "mix42")
SINGLE_30B = Case("single24", "llama1_30b")
SMALL = Case("small10", "llama1_30b", "mix10")

# Helix's flow, its solver's seconds, and our goal.
FLOWS = {
    SINGLE: (1289.56, 600, 2045),
    GEO: (1212.18, 2700, 1750),
    HETERO: (4137.55, 3003, 5900),
    SMALL: (286.59, 3803, 286.59),
}
# Helix's decode tokens/s, and our goal.
SERVED = {SINGLE: (252.1, 645), GEO: (98.0, 460), HETERO: (645.6, 1670), SINGLE_30B: (339.6, 720)}
# Offered tokens/s, then Helix's median and p95 token gap and p95 time to first token, in seconds.
ONLINE = {SINGLE: (700, 0.98, 3.19, 4.41), GEO: (320, 0.93, 7.72, 9.41), HETERO: (2150, 0.73, 2.18, 3.51)}
MEAN_REQUEST_TOKENS = 995.53
