"""FreeRide's sweeps over model size and micro-batch count, on the EMULATED devices of emulated.py."""

import argparse
import statistics

from benchmarks.harvest.emulated import DEFAULT, TASKS, Job, Result, copies, measure
from benchmarks.harvest.host import print_table

JOBS = (
    Job("1.2B", 288 / 216, (5, 12, 21, 32)),
    Job("6B", 120 / 216, (1, 6, 10, 14)),
    Job("3.6B, 6 micro-batches", 1, DEFAULT.memory_gib, 6),
    Job("3.6B, 8 micro-batches", 1, DEFAULT.memory_gib, 8),
)
POLICIES = ("millrace", "freeride")


def row(job: Job, ours: list[Result], theirs: list[Result]) -> list[str]:
    def mean(results: list[Result]) -> str:
        columns = zip(*((one.increase, one.filled, one.saving) for one in results), strict=True)
        increase, filled, saving = map(statistics.mean, columns)
        return Result(increase, filled, 0, saving).cells()

    gains = [one.steps / other.steps for one, other in zip(ours, theirs, strict=True)]
    worst = max(one.increase for one in ours)
    return [
        job.name,
        mean(ours),
        mean(theirs),
        f"{100 * worst:.2f}",
        f"{statistics.geometric_mean(gains):.2f} ({min(gains):.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    conditions = [(job, policy, copies(task, job)) for job in JOBS for task in TASKS for policy in POLICIES]
    results = measure(conditions, parser.parse_args().steps)
    print_table(
        "Emulated devices, means of six tasks. Cells: time increase % / bubble time filled % / net saving %",
        [
            "Job",
            "Millrace",
            "FreeRide's policy",
            "Millrace's worst increase %",
            "Side work over FreeRide's (least)",
        ],
        (
            row(job, *([results[job, policy, copies(task, job)] for task in TASKS] for policy in POLICIES))
            for job in JOBS
        ),
    )


if __name__ == "__main__":
    main()
