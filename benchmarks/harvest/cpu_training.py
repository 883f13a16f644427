"""Real two-stage GPT training on two cores, with PageRank beside each stage, in interleaved conditions.

Side work is the CPU time of the side processes, read at both edges of each of the stage's waits.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from typing import Any

from benchmarks.harvest.host import BUILT_EXAMPLES, Host, check_targets, last_json, print_table, until
from benchmarks.harvest.measures import cpu_seconds, descendants, idle_seconds, increase

SIDE_TASK = [str(BUILT_EXAMPLES / "pagerank"), "random:20000", "200000000"]
STEPS_PER_BLOCK = 2
# The conditions without Millrace: their scheduling policy, and whether they start from another session.
PLAIN = {
    "SCHED_IDLE, in the trainer's session": (os.SCHED_IDLE, False),
    "SCHED_IDLE, from another terminal": (os.SCHED_IDLE, True),
    "Normal priority": (os.SCHED_OTHER, False),
}
CONDITIONS = ["No side task", "Millrace", *PLAIN]


class Meter:
    """Splits a stage's time, and the side processes' CPU time, into waiting and computing."""

    def __init__(self) -> None:
        self.restart([])

    def restart(self, processes: list[int]) -> None:
        self.processes = processes
        self.totals = {"wait_s": 0.0, "compute_s": 0.0, "side_wait_s": 0.0, "side_compute_s": 0.0}
        self.last = time.perf_counter(), cpu_seconds(processes)

    def close(self, stretch: str) -> None:
        now = time.perf_counter(), cpu_seconds(self.processes)
        self.totals[f"{stretch}_s"] += now[0] - self.last[0]
        self.totals[f"side_{stretch}_s"] += now[1] - self.last[1]
        self.last = now

    def wrap(self, wait: Any) -> Any:
        def metered(works: Any) -> None:
            if works:
                self.close("compute")
                wait(works)
                self.close("wait")

        return metered


def start_plain(policy: int, own_session: bool) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *SIDE_TASK], start_new_session=own_session)
    os.sched_setscheduler(process.pid, policy, os.sched_param(0))
    time.sleep(0.2)
    process.send_signal(signal.SIGSTOP)
    return process


def run_rank(rounds: int, manager: int) -> None:
    import train_pipelining
    from millrace import harvest
    from millrace.harvest._marker import Marker
    from torch import distributed
    from torch.distributed.pipelining import schedules

    trainer = train_pipelining.Trainer(train_pipelining.parser().parse_args([]), train_pipelining.join())
    steps = {False: trainer.schedule.step}
    stage = harvest.attach(trainer.schedule)
    if stage is None:
        raise RuntimeError("the schedule could not be hooked")
    steps[True] = trainer.schedule.step
    meter = Meter()
    schedules._wait_batch_p2p = meter.wrap(schedules._wait_batch_p2p)
    until(lambda: stage.activity().tasks, "the side task")
    for _ in range(6):
        trainer.step()
    plain = {name: start_plain(*how) for name, how in PLAIN.items()}
    # The task and its keeper on this rank's core. The manager's own time is reported apart.
    harvesters = [one for one in descendants(manager) if os.sched_getaffinity(one) == os.sched_getaffinity(0)]
    blocks: dict[str, list[dict[str, float]]] = {name: [] for name in CONDITIONS}
    order = random.Random(1)
    for _ in range(rounds):
        for name in order.sample(CONDITIONS, len(CONDITIONS)):
            harvesting = name == "Millrace"
            trainer.schedule.step, Marker.current = steps[harvesting], None
            if distributed.get_rank() == 0:
                os.kill(manager, signal.SIGCONT if harvesting else signal.SIGSTOP)
            distributed.barrier()
            if name in plain:
                plain[name].send_signal(signal.SIGCONT)
            manager_s, idle_s = cpu_seconds([manager]), idle_seconds()

            meter.restart([plain[name].pid] if name in plain else harvesters if harvesting else [])
            for _ in range(STEPS_PER_BLOCK):
                trainer.step()
            meter.close("compute")
            around = {"manager_s": cpu_seconds([manager]) - manager_s, "idle_s": idle_seconds() - idle_s}
            blocks[name].append(meter.totals | around)
            Marker.current = None
            if name in plain:
                plain[name].send_signal(signal.SIGSTOP)
            distributed.barrier()
    for process in plain.values():
        process.kill()
        process.wait()
    gathered: list[Any] = [None, None]
    distributed.all_gather_object(gathered, blocks)
    if distributed.get_rank() == 0:
        print(json.dumps({"stages": gathered}))


def report(stages: list[Any]) -> int:
    def total(name: str, key: str) -> list[float]:
        return [sum(block[key] for block in stage[name]) for stage in stages]

    def shares(name: str, stretch: str) -> list[float]:
        return [
            side / own
            for side, own in zip(total(name, f"side_{stretch}_s"), total(name, f"{stretch}_s"), strict=True)
        ]

    # The first stage starts and ends each step.
    walls = {name: [block["wait_s"] + block["compute_s"] for block in stages[0][name]] for name in CONDITIONS}
    alone = walls["No side task"]
    waiting = " and ".join(f"{100 * wait_s / sum(alone):.0f}%" for wait_s in total("No side task", "wait_s"))
    print_table(
        f"{len(alone)} rounds of {STEPS_PER_BLOCK} steps. Alone, a step takes "
        f"{1e3 * sum(alone) / len(alone) / STEPS_PER_BLOCK:.0f} ms and the stages wait {waiting} of the time",
        [
            "Condition",
            "Waiting time filled %, stages 0 / 1",
            "Compute time taken %",
            "Slowdown % (95% interval)",
        ],
        (
            [
                name,
                " / ".join(f"{100 * share:.1f}" for share in shares(name, "wait")),
                " / ".join(f"{100 * share:.2f}" for share in shares(name, "compute")),
                increase(walls[name], alone),
            ]
            for name in CONDITIONS[1:]
        ),
    )
    print(f"\nThe manager used {total('Millrace', 'manager_s')[0] / sum(walls['Millrace']):.2%} of one core.")
    idle = sum(total("No side task", "idle_s")) / sum(total("No side task", "wait_s"))
    print(f"With no side task the cores were idle for {idle:.0%} of the waits; others used the rest.")
    return check_targets(
        {
            "side work fills 70% of each stage's waiting time": min(shares("Millrace", "wait")) >= 0.7,
            "and takes under 0.5% of its compute time": max(shares("Millrace", "compute")) < 0.005,
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--manager", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.manager:
        run_rank(options.rounds, options.manager)
        return 0
    with Host() as host:
        for stage in range(2):
            host.submit(*SIDE_TASK, stage=stage)
        ranks = host.torchrun(2, __file__, f"--rounds={options.rounds}", f"--manager={host.manager.pid}")
        return report(last_json(ranks)["stages"])


if __name__ == "__main__":
    sys.exit(main())
