"""Counts what a loaded server asks of the pretend GPU; docs/gpu.md has the table. A miss exits with 1."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.arrivals import Arrivals
from benchmarks.serving.rig import BUILD, TOOLS
from tests.pretend_gpu.launches import DEVICE, Log, Totals, variables
from tests.serving.cluster import Cluster, wait_until

DENSE = ("llama3.1-8b", "q4_0")
HYBRID = ("qwen3.5-27b+mtp", "q4_0", "20")  # About as large, with so few layers.
PLAIN = ("--no-speculation", "--no-prefix-cache")
TOP_P = ("--temperature=0.8", "--top-p=0.95")
VULKAN = {"rules": "vulkan"}
REPEATS = {"repeats": 0.9}
LOADS = {32: Arrivals(32, 8), 64: Arrivals(64, 6), 256: Arrivals(256, 4)}
HEADER = """\
| Load | Steps | Pairs covered | Decodes replayed | All replayed | To the host | Allocations | Host's time | |
|---|---|---|---|---|---|---|---|---|"""


@dataclass
class Case:
    name: str
    load: Arrivals
    flags: Sequence[str] = PLAIN
    device: Mapping[str, object] = field(default_factory=dict)
    model: Sequence[str] = DENSE
    memory: str | None = None  # By default, all of the device's.


def cases() -> list[Case]:
    def at_each_load(
        name: str, flags: Sequence[str], device: Mapping[str, object], model: Sequence[str] = DENSE
    ) -> list[Case]:
        return [Case(f"{name}, {streams}", load, flags, device, model) for streams, load in LOADS.items()]

    # With this little memory, the prefix cache is full after a third of the requests.
    full = [
        Case(
            f"{name}, full prefix cache, {streams}",
            LOADS[streams],
            ("--no-speculation",),
            {"rules": name.lower(), "bytes": size},
        )
        for name in ("CUDA", "Vulkan")
        for streams, size in ((64, 24e9), (256, 60e9))
    ]
    return [
        *at_each_load("CUDA", PLAIN, {}),
        *at_each_load("Vulkan", PLAIN, VULKAN),
        *full,
        *at_each_load("CUDA, q8_0 KV", (*PLAIN, "--kv-type=q8_0"), {}),
        *at_each_load("CUDA, drafts", ("--no-prefix-cache",), REPEATS),
        *at_each_load("CUDA, hybrid", PLAIN, {}, HYBRID),
        *at_each_load("CUDA, hybrid with MTP", ("--no-prefix-cache",), REPEATS, HYBRID),
        Case("CUDA, 500 in and 750 out, 256", Arrivals(256, 2, 500, 750)),
        Case("CUDA, top-p, 256", Arrivals(256, 4, flags=TOP_P)),
        Case("CUDA, top-k, 256", Arrivals(256, 4, flags=(*TOP_P, "--top-k=40"))),
        Case("CUDA, lengths of every size, 64", Arrivals(64, 6, spread=0.8)),
    ]


def random_model(shape: str, *details: str) -> Path:
    """Makes the file on first use."""
    path = BUILD / "bench" / f"{'-'.join([shape, *details])}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        subprocess.run([TOOLS / "random_model", shape, path, *details], check=True)
    return path


def count(case: Case, gguf: Path, folder: Path) -> Totals:
    """Over every step from the first request on, so graphs are built as they are needed."""
    log = Log(folder / "launches")
    with Cluster(folder) as cluster:
        cluster.serve(gguf, "--context", 32768, *case.flags)
        cluster.variables = variables(hollow=1, log=log.path, **case.device)
        cluster.worker(
            "gpu", "--device", DEVICE, "--model", gguf, *(["--memory", case.memory] if case.memory else [])
        )
        wait_until(cluster.healthy, "the worker to load", 300)
        cluster.complete("t300", 1)  # Its launch carries the counts of the load.
        log.take()
        case.load.send(cluster.url, folder)
    return Totals.of(log.take())


def misses(case: Case, totals: Totals) -> list[str]:
    replays = case.device.get("rules") != "vulkan"
    checks = {
        "pairs": totals.covered <= 1.5,
        "decodes": not replays or totals.decodes_replayed is None or totals.decodes_replayed >= 0.8,
        "replays": not replays or totals.replayed >= 0.7,
        "bytes": totals.bytes_to_host + totals.saved_bytes < 1e6,
        "allocations": totals.allocations == 0,
        "time": totals.host_s < 0.005,
    }
    return [name for name, holds in checks.items() if not holds]


def row(case: Case, totals: Totals) -> str:
    shares = [totals.decodes_replayed, totals.replayed]
    missed = misses(case, totals)
    cells = [
        case.name,
        str(totals.steps),
        f"{totals.covered:.2f}",
        *(
            "" if share is None or case.device.get("rules") == "vulkan" else f"{share:.0%}"
            for share in shares
        ),
        f"{totals.bytes_to_host / 1e6:.2f} MB"
        + (f", and {totals.saved_bytes / 1e6:.0f} of KV" if totals.saved_bytes else ""),
        str(totals.allocations),
        f"{totals.host_s * 1e3:.1f} ms",
        f"MISSED: {', '.join(missed)}" if missed else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the rows of these names")
    wanted = parser.parse_args().names
    print(HEADER)
    met = True
    for case in cases():
        if wanted and case.name not in wanted:
            continue
        with tempfile.TemporaryDirectory(prefix="millrace-bench-") as folder:
            totals = count(case, random_model(*case.model), Path(folder))
        print(row(case, totals), flush=True)
        met &= not misses(case, totals)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
