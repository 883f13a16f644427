"""The steps of `make gpu-check` that serve; docs/gpu.md describes them. Exits with 1 if a check fails."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.serving.results import HEADER, compare, rates
from benchmarks.serving.rig import Rig
from benchmarks.serving.servers import PLAIN, layers_of, llama_cpp, new_cluster, server_of
from tests.architectures.models import (
    GROUP_KINDS,
    KINDS,
    WITH_MTP,
    compare_cuts,
    faults,
    worst,
    write_model,
    write_models,
)
from tests.serving.cluster import MILLRACE, Cluster, wait_until

PROGRAMS = MILLRACE.parent
TOLERANCE = 0.03  # GPUs multiply in 16 bits.


def logits(rig: Rig, device: str, _small: bool) -> Iterator[bool]:
    folder = rig.folder()
    write_models(folder, KINDS.values(), PROGRAMS)
    for kind, name in KINDS.items():
        try:
            result = compare_cuts(folder / f"{name}.gguf", device, PROGRAMS)
            found = faults(result, TOLERANCE, TOLERANCE)
            print(
                f"{kind}: errors of {worst(result, 'its kernels'):.0e} and {worst(result, 'our kernels'):.0e}"
            )
        except RuntimeError as error:
            found = [str(error)]
        for fault in found:
            print(f"{kind}: FAILED: {fault}")
        yield not found
    for kind, name in GROUP_KINDS.items():
        gguf = write_model(folder, name, PROGRAMS)
        most = max(compare_cuts(gguf, device, PROGRAMS, groups_against=gguf)["groups"].values())
        print(f"{kind}, in groups: {'an' if most <= TOLERANCE else 'FAILED: an'} error of {most:.0e}")
        yield most <= TOLERANCE


def serve(rig: Rig, gguf: Path, layout: Mapping[str, tuple[int, int]], flags: Sequence[object]) -> Cluster:
    cluster = new_cluster(rig)
    cluster.serve(gguf, *PLAIN, "--activations", 32, "--plan", cluster.plan(layout))
    for name in layout:
        cluster.worker(name, "--threads", max(1, len(rig.cores) // 2), "--model", gguf, *flags)
    wait_until(cluster.healthy, "the workers to load", 300)
    return cluster


def layouts(gguf: Path) -> dict[str, dict[str, tuple[int, int]]]:
    layers = layers_of(gguf)
    return {
        "unsplit": {"whole": (0, layers)},
        "split": {"first": (0, layers // 2), "last": (layers // 2, layers)},
    }


def same_text(rig: Rig, device: str) -> bool:
    folder = rig.folder()
    write_models(folder, [KINDS["delta-net"]], PROGRAMS)
    gguf = next(folder.iterdir())
    whole, halves = layouts(gguf).values()
    plenty = ["--device", device, "--memory", "200MB"]
    cramped = ["--device", device, "--memory", f"{gguf.stat().st_size * 9 // 10}B", "--host-memory", "1GB"]
    texts = []
    for layout, flags in ((whole, plenty), (halves, plenty), (whole, cramped)):
        cluster = new_cluster(rig)
        cluster.serve(gguf, "--context", 64, "--plan", cluster.plan(layout))
        for name in layout:
            cluster.worker(name, *flags)
        texts.append(cluster.complete("The old mill stood by the river, and", 8))
    spilled = cluster.nodes()["whole"]["host_expert_layers"]
    print(f"Text unsplit, split, and with the experts of {spilled} layers in main memory: {texts}")
    return len(set(texts)) == 1


def group_and_drafts(rig: Rig, device: str) -> bool:
    """The draft model is the model itself."""
    folder = rig.folder()
    divisible, with_mtp = (
        write_model(folder, name, PROGRAMS) for name in (GROUP_KINDS["experts"], WITH_MTP[3])
    )

    def reply(gguf: Path, workers: int, *flags: object) -> tuple[str, dict[str, Any]]:
        with ExitStack() as stack:
            cluster = new_cluster(replace(rig, stack=stack))
            cluster.serve(gguf, "--context", 64, "--wait-for", workers, *flags)
            for index in range(workers):
                cluster.worker(f"worker-{index}", "--device", device, "--memory", "300MB")
            return cluster.complete(
                "The old mill stood by the river, and", 16, ignore_eos=True
            ), cluster.describe()

    plain, plain_mtp = (reply(gguf, 1, "--no-speculation")[0] for gguf in (divisible, with_mtp))
    grouped, group = reply(divisible, 2, "--tensor-parallel", 2)
    drafted, drafts = reply(divisible, 1, "--draft", divisible, "--draft-device", device)
    guessed, mtp = reply(with_mtp, 1)
    print(f"Text alone, in a group and with a draft model: {[plain, grouped, drafted]}")
    print(f"Text without and with an MTP layer: {[plain_mtp, guessed]}")
    guesses = [described["requests"]["guessed_tokens"] for described in (drafts, mtp)]
    print(f"Guesses by the draft model and by the MTP layer: {guesses}")
    in_group = all(node["group"] for node in group["nodes"])
    return plain == grouped == drafted and plain_mtp == guessed and in_group and min(guesses) > 0


def serving(rig: Rig, device: str, small: bool) -> Iterator[bool]:
    yield same_text(rig, device)
    yield group_and_drafts(rig, device)
    shape, streams, tokens = ("smollm2-135m", [1, 2], 4) if small else ("qwen3-30b-a3b", [1, 16, 128], 64)
    gguf = rig.folder() / "random.gguf"
    subprocess.run([PROGRAMS / "random_model", shape, gguf, "q4_0"], check=True)
    # llama.cpp looks for back ends only beside its program, or here.
    os.environ["GGML_BACKEND_PATH"] = str(next(PROGRAMS.parent.glob("lib/millrace/gpu/*")))
    for back_end in PROGRAMS.parent.glob("lib/millrace/libggml-cpu*"):
        if not (PROGRAMS / back_end.name).exists():
            (PROGRAMS / back_end.name).symlink_to(os.path.relpath(back_end, PROGRAMS))
    peer = llama_cpp(rig, max(streams), "--gpu-layers", 999, "--split-mode", "none", gguf=gguf)
    del os.environ["GGML_BACKEND_PATH"]
    print(HEADER)
    for name, layout in layouts(gguf).items():
        with ExitStack() as stack:
            own = Rig(rig.model, rig.llama_cpp, rig.cores, rig.repeats, stack)
            memory = int(gguf.stat().st_size * (1.5 if small else 1.25) / len(layout)) + 50_000_000
            ours = server_of(serve(own, gguf, layout, ["--device", device, "--memory", f"{memory}B"]))
            for count in streams:
                loads = {
                    side: partial(server.load, count, 1, tokens, tokens)
                    for side, server in (("ours", ours), ("peer", peer))
                }
                runs = rig.interleave(loads)
                # Two stages on one GPU take turns, and a software driver's speeds mean nothing.
                target = 0.95 if name == "unsplit" and not small else None
                row = compare(
                    f"{shape}, {name}, {count} streams",
                    rates(runs["ours"]),
                    "llama.cpp",
                    rates(runs["peer"]),
                    target,
                )
                print(row, flush=True)
                yield row.met


def main() -> int:
    steps = {"logits": logits, "serving": serving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=list(steps))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument(
        "--small", action="store_true", help="a small model and no targets, for a software driver"
    )
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        rig = Rig("", PROGRAMS, sorted(os.sched_getaffinity(0)), 1 if arguments.small else 3, stack)
        return 0 if all(list(steps[arguments.step](rig, arguments.device, arguments.small))) else 1


if __name__ == "__main__":
    sys.exit(main())
