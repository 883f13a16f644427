"""One real CUDA stage between timed neighbours, beside ResNet and VGG training.

The stage is the first of four in a 1F1B schedule. As with NCCL, it waits in a spinning kernel,
while the host runs ahead. `--device cpu` rehearses this script without a GPU, and its figures mean nothing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import Journal
from benchmarks.harvest.host import Host, check_targets, last_json, print_table

NETWORKS = ("resnet18", "resnet50", "vgg19")
FORWARD_S, BACKWARD_S = 0.15, 0.25
DRAIN_S = 0.5  # For the kernels that a stopped task has already queued.
MPS_CONTROL = "nvidia-cuda-mps-control"


def calibrated(
    work: Callable[[int], object], amount: int, finish: Callable[[], None]
) -> Callable[[float], object]:
    """Turns work of a given amount into work that takes a given time on an undisturbed device."""
    for _ in range(2):
        start_s = time.perf_counter()
        work(amount)
        finish()
    per_s = amount / (time.perf_counter() - start_s)
    return lambda seconds: work(max(1, round(seconds * per_s)))


def lines_in(path: Path) -> int:
    return len(path.read_bytes()) if path.exists() else 0


@contextmanager
def stopped(processes: list[int]) -> Iterator[None]:
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    time.sleep(DRAIN_S)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)


def run_stage(device: str, steps: int, harvested: bool, progress: Path) -> None:
    """Times `steps` steps beside each network that standard input names, and as many without it.

    The two kinds alternate, since a device's speed drifts by more than the cost being measured. A harvested
    task sits out a step that has no marks. A co-located one, whose process id follows its name, is stopped.
    """
    import torch
    from millrace import harvest

    on_gpu = device != "cpu"
    finish: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    torch.manual_seed(1)
    matrix = torch.randn((4096 if on_gpu else 256,) * 2, device=device)
    product = matrix @ matrix
    expected = product.clone()
    compute = calibrated(
        lambda count: [torch.mm(matrix, matrix, out=product) for _ in range(count)], 100, finish
    )
    wait = calibrated(getattr(torch.cuda, "_sleep"), 10**9, finish) if on_gpu else time.sleep  # noqa: B009
    stage = harvest.Stage(device=device, stage_count=1) if harvested else None

    def step(marker: harvest.Stage | None) -> float:
        start_s = time.perf_counter()
        compute(4 * FORWARD_S)
        for place, seconds in enumerate([3 * BACKWARD_S, FORWARD_S, FORWARD_S, FORWARD_S]):
            if marker:
                marker.begin_bubble(f"await-gradient#{place}")
            wait(seconds)
            if marker:
                marker.end_bubble()
            compute(BACKWARD_S)
        finish()
        return time.perf_counter() - start_s

    for _ in range(steps):
        step(stage)
    marked_s = stage.activity().bubble_s if stage else 0
    print("ready", flush=True)
    results = {}
    for line in sys.stdin:
        network, *processes = line.split()
        file = progress / network
        for _ in range(20):
            if lines_in(file) < 3:
                step(stage)
        before = lines_in(file)
        alone_s = beside_s = 0.0
        for _ in range(steps):
            with stopped(list(map(int, processes))):
                alone_s += step(None)
            time.sleep(DRAIN_S)  # Both kinds of step start after the same rest.
            beside_s += step(stage)
        results[network] = {"increase": beside_s / alone_s - 1, "steps": lines_in(file) - before}
        print("ready", flush=True)
    marked = marked_s / (steps * 3 * (BACKWARD_S + FORWARD_S))
    print(json.dumps({"tasks": results, "marked": marked, "intact": torch.equal(product, expected)}))


def run_task(network: str, device: str, progress: Path) -> None:
    from millrace import harvest
    from train_classifier import Classifier

    class Counted(Classifier):
        def step(self) -> bool:
            more = super().step()
            with (progress / network).open("ab") as file:
                file.write(b"\n")
            return more

    harvest.run(Counted(network, 10**9, *((2, 32) if device == "cpu" else (64, 224))))


@contextmanager
def mps_daemon(host: Host, wanted: bool) -> Iterator[None]:
    """A daemon of this check's own. Without one, its empty pipe folder keeps any other daemon out of it."""
    for kind in ("PIPE", "LOG"):
        (host.home / kind).mkdir()
        host.environment[f"CUDA_MPS_{kind}_DIRECTORY"] = str(host.home / kind)
    if wanted:
        subprocess.run([MPS_CONTROL, "-d"], env=host.environment, check=True)
    try:
        yield
    finally:
        if wanted:
            subprocess.run([MPS_CONTROL], input="quit -t 10\n", text=True, env=host.environment, timeout=60)


def measure(options: argparse.Namespace, harvested: bool, mps: bool) -> Any:
    with Host(manager=False) as host, mps_daemon(host, mps):
        if harvested:
            host.start_manager()
        command = [sys.executable, __file__, f"--device={options.device}", f"--progress={host.home}"]
        role = "--role=harvested-stage" if harvested else "--role=stage"
        stage = host.spawn(*command, role, f"--steps={options.steps}", stdin=subprocess.PIPE)

        def await_stage() -> None:
            if stage.stdout is None or stage.stdout.readline() != "ready\n":
                raise RuntimeError("the stage failed")

        await_stage()
        host.environment |= {"MILLRACE_TASK_DEVICE": options.device, "CUDA_MPS_CLIENT_PRIORITY": "1"}
        for network in options.networks:
            words = [*command, f"--role={network}"]
            task = host.submit(*words, step_limit="30s") if harvested else host.spawn(*words)
            print(network, "" if isinstance(task, int) else task.pid, file=stage.stdin, flush=True)
            await_stage()
            if isinstance(task, int):
                print(f"{network}: {host.task(task)}", file=sys.stderr)
                host.output("cancel", task)
            else:
                task.terminate()
                task.wait()
        return last_json(stage)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument(
        "--results", type=Path, default=Path("build/gpu-check"), help="a folder; empty it to measure again"
    )
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--progress", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role in NETWORKS:
        run_task(options.role, options.device, options.progress)
    elif options.role:
        run_stage(options.device, options.steps, options.role == "harvested-stage", options.progress)
    if options.role:
        return 0
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if options.device != "cpu" and subprocess.run(probe).returncode != 0:
        sys.exit(f"error: {sys.executable} has no PyTorch that sees a GPU; set GPU_PYTHON to one that does")

    conditions = {"Millrace": (True, False), "Co-location": (False, False)}
    if options.device != "cpu" and shutil.which(MPS_CONTROL):
        conditions |= {"Millrace under MPS": (True, True), "MPS alone": (False, True)}
    else:
        print(f"MPS is not checked: it needs a GPU and {MPS_CONTROL}")
    journal = Journal(options.results, "harvest")
    results = {}
    for name, how in conditions.items():
        results[name] = journal.once(name, partial(measure, options, *how))
        print(f"{name}: {results[name]}", flush=True)
    most = 0.02 if options.device == "cpu" else 0.01
    print_table(
        f"{options.device}, {options.steps} steps. Cells: time increase % / side steps",
        ["Task", *results],
        (
            [
                network,
                *("{increase:.2%} / {steps}".format(**one["tasks"][network]) for one in results.values()),
            ]
            for network in options.networks
        ),
    )
    ours = [result for name, result in results.items() if conditions[name][0]]
    tasks = [task for result in ours for task in result["tasks"].values()]
    return check_targets(
        {
            "marks span the waits on the stream, within 10%": all(
                abs(one["marked"] - 1) < 0.1 for one in ours
            ),
            "the stage's results are unchanged": all(one["intact"] for one in results.values()),
            "every harvested task makes progress": all(task["steps"] > 0 for task in tasks),
            f"harvesting adds under {most:.0%} to the stage's time": all(
                task["increase"] < most for task in tasks
            ),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
