"""FreeRide's experiments, with real processes on EMULATED devices: work is a sleep that holds a lock.

Every condition has its own processes, manager and home, and all of a table's conditions run at the same time.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks.harvest.host import BUILT_BENCHMARKS, Host, check_targets, last_json, print_table

EMULATOR = BUILT_BENCHMARKS / "harvest_emulator"
SERVER_PRICE, SIDE_PRICE = 3.96, 0.18  # Dollars an hour: the four-GPU server, and one RTX 3080.


@dataclass(frozen=True)
class Task:
    name: str
    step_s: float
    allowance_s: float  # FreeRide's, with the sleep that its library adds after each step.
    sleep_s: float
    memory_gib: float
    steps_per_s_elsewhere: float  # On the RTX 3080.


@dataclass(frozen=True)
class Job:
    name: str
    scale: float  # Of a micro-batch's time: layers times micro-batch size, with the 3.6B model's as 1.
    memory_gib: tuple[int, ...]
    micro_batches: int = 4


TASKS = (
    Task("ResNet18", 0.0306, 0.048, 0.005, 3.63, 998.7 / 64),
    Task("ResNet50", 0.0889, 0.108, 0.005, 7.51, 393.4 / 64),
    Task("VGG19", 0.1748, 0.216, 0.005, 11.51, 161.8 / 64),
    Task("PageRank", 0.0035, 0.012, 0.010, 1.91, 126.3),
    Task("Graph SGD", 0.145, 0.180, 0.010, 1.91, 1.5),
    Task("Image", 0.047, 0.060, 0.010, 10.41, 7.8),
)
MIX = (TASKS[3], TASKS[0], TASKS[5], TASKS[2])
DEFAULT = Job("3.6B", 1, (3, 9, 16, 24))
FORWARD_S, BACKWARD_S = 0.22, 1.04 / 3

Workload = tuple[Task | None, ...]  # What each stage runs.
Condition = tuple[Job, str, Workload]
NOTHING: Workload = (None,) * 4


def copies(task: Task, job: Job) -> Workload:
    return tuple(task if task.memory_gib < memory else None for memory in job.memory_gib)


def prepare(stack: ExitStack, condition: Condition, steps: int) -> subprocess.Popen[str]:
    job, policy, workload = condition
    managed = policy in ("millrace", "imperative")
    host = stack.enter_context(Host(manager=managed))
    machine = host.home / "machine"
    shape = [job.scale * FORWARD_S, job.scale * BACKWARD_S, job.micro_batches, steps, *job.memory_gib]
    pipeline = host.spawn(EMULATOR, "pipeline", machine, policy, *shape, stdin=subprocess.PIPE)
    if pipeline.stdout is None or pipeline.stdout.readline() != "ready\n":
        raise RuntimeError("the emulated pipeline did not start")
    for stage, task in enumerate(workload):
        if task is None:
            continue
        command = [EMULATOR, "task", machine, policy, task.step_s]
        if managed:
            flags = {"mode": "imperative"} if policy == "imperative" else {}
            # Copies of one task are left to the manager to place; the mix goes where the paper puts it.
            host.submit(
                *command,
                memory=f"{task.memory_gib}GiB",
                **flags,
                **({"stage": stage} if workload == MIX else {}),
            )
        else:
            host.spawn(*command, stage, task.allowance_s, task.sleep_s)
    return pipeline


@dataclass(frozen=True)
class Result:
    increase: float
    filled: float  # Of bubble time, on the stages that have a task.
    steps: int
    saving: float

    def cells(self) -> str:
        return f"{100 * self.increase:.2f} / {100 * self.filled:.1f} / {100 * self.saving:.1f}"


def score(workload: Workload, measured: Any, baseline_s: float) -> Result:
    used = [(task, stage) for task, stage in zip(workload, measured["stages"], strict=True) if task]
    if sum(stage["steps"] for _, stage in used) != sum(stage["steps"] for stage in measured["stages"]):
        raise RuntimeError(f"a task ran on a stage without the memory for it: {workload} {measured}")
    increase = measured["seconds"] / baseline_s - 1
    elsewhere_s = sum(stage["steps"] / task.steps_per_s_elsewhere for task, stage in used)
    bubble_s = sum(stage["bubble_s"] for _, stage in used)
    return Result(
        increase,
        sum(stage["filled_s"] for _, stage in used) / bubble_s if used else 0,
        sum(stage["steps"] for _, stage in used),
        SIDE_PRICE * elsewhere_s / (SERVER_PRICE * baseline_s) - increase,
    )


def measure(conditions: list[Condition], steps: int) -> dict[Condition, Result]:
    baselines = [(job, "none", NOTHING) for job in dict.fromkeys(job for job, _, _ in conditions)]
    print(f"Running {len(conditions) + len(baselines)} conditions of {steps} steps", file=sys.stderr)
    with ExitStack() as stack:
        pipelines = {one: prepare(stack, one, steps) for one in baselines + conditions}
        for (_, _, workload), pipeline in pipelines.items():
            print(sum(task is not None for task in workload), file=pipeline.stdin, flush=True)
        measured = {one: last_json(pipeline) for one, pipeline in pipelines.items()}
    for job, policy, workload in baselines:
        baseline = measured[job, policy, workload]
        bubbles = sum(stage["bubble_s"] for stage in baseline["stages"]) / (4 * baseline["seconds"])
        print(
            f"{job.name} alone: {baseline['seconds']:.2f} s, {100 * bubbles:.1f}% in bubbles; "
            f"late wake-ups added {baseline['seconds'] / baseline['ideal_s'] - 1:.2%} to its ideal time"
        )
    return {
        one: score(one[2], measured[one], measured[one[0], "none", NOTHING]["seconds"]) for one in conditions
    }


def paper_table(steps: int) -> int:
    policies = ("millrace", "freeride", "colocated", "imperative")
    workloads = {task.name: copies(task, DEFAULT) for task in TASKS} | {"Mixed": MIX}
    results = measure([(DEFAULT, policy, load) for load in workloads.values() for policy in policies], steps)
    ours = {name: results[DEFAULT, "millrace", load] for name, load in workloads.items()}
    gain = {
        task.name: ours[task.name].steps / results[DEFAULT, "freeride", workloads[task.name]].steps
        for task in TASKS
    }
    print_table(
        "Emulated devices, 3.6B pattern. Cells: time increase % / bubble time filled % / net cost saving %",
        [
            "Task",
            "Millrace",
            "FreeRide's policy",
            "Co-location",
            "Millrace, imperative",
            "Side work over FreeRide's",
        ],
        (
            [
                name,
                *(results[DEFAULT, policy, load].cells() for policy in policies),
                f"{gain[name]:.2f}" if name in gain else "-",
            ]
            for name, load in workloads.items()
        ),
    )
    mean_gain = statistics.geometric_mean(gain.values())
    return check_targets(
        {
            "time increase at most 0.5% for every task": all(one.increase <= 0.005 for one in ours.values()),
            "88% of bubble time filled by steps of up to 31 ms": all(
                ours[task.name].filled >= 0.88 for task in TASKS if task.step_s <= 0.031
            ),
            "side work at least 1.15 times FreeRide's for every task": min(gain.values()) >= 1.15,
            f"and 1.6 times by geometric mean ({mean_gain:.2f})": mean_gain >= 1.6,
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    return paper_table(parser.parse_args().steps)


if __name__ == "__main__":
    sys.exit(main())
