"""One step of `make gpu-check`; docs/gpu.md describes them. Exits with 1 if a check fails."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.gpu import correctness, speed
from benchmarks.gpu.journal import Journal
from benchmarks.serving.rig import Rig
from tests.serving.cluster import MILLRACE

PROGRAMS = MILLRACE.parent


def show_peer_the_back_ends(device: str) -> None:
    """llama.cpp looks for them only beside its program, or where this variable says."""
    libraries = PROGRAMS.parent / "lib" / "millrace"
    os.environ["GGML_BACKEND_PATH"] = str(libraries / "gpu" / f"libggml-{device.split(':')[0]}.so")
    for back_end in libraries.glob("libggml-cpu*"):
        if not (PROGRAMS / back_end.name).exists():
            (PROGRAMS / back_end.name).symlink_to(os.path.relpath(back_end, PROGRAMS))


def run(step: str, rig: Rig, journal: Journal, device: str, small: bool) -> Iterator[bool]:
    if step == "logits":
        return correctness.logits(rig, journal, device)
    if step == "serving":
        return correctness.serving(rig, journal, device)
    show_peer_the_back_ends(device)
    return (
        speed.kernels(rig, journal, small)
        if step == "kernels"
        else speed.on_gpu(step, rig, journal, device, small)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["logits", "serving", *speed.SHAPES, "kernels"])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--results", type=Path, required=True, help="a folder; empty it to measure again")
    parser.add_argument(
        "--small", action="store_true", help="small models and no targets, for a device in software"
    )
    arguments = parser.parse_args()
    journal = Journal(arguments.results, arguments.step + "-small" * arguments.small)
    with ExitStack() as stack:
        rig = Rig("", PROGRAMS, sorted(os.sched_getaffinity(0)), 1, stack)
        return 0 if all(list(run(arguments.step, rig, journal, arguments.device, arguments.small))) else 1


if __name__ == "__main__":
    sys.exit(main())
