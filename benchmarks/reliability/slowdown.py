"""Slows one of two replicas to about a third of its speed, and shows how the requests follow."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.serving.cluster import Cluster, import_model
from tests.serving.streams import Stream, prompts

LAYOUT = {"steady": (0, 6), "slowed": (0, 6)}
PHASE_S = 12


def share_of_requests(cluster: Cluster) -> float:
    """The slowed worker's, with requests that arrive at a fixed rate, well within what both can serve."""
    before = cluster.nodes()
    streams = []
    for prompt in prompts(5 * PHASE_S):
        streams.append(Stream(cluster, prompt, 24))
        time.sleep(0.2)
    for stream in streams:
        stream.result()
    time.sleep(1)
    tokens = {
        name: node["tokens_processed"] - before[name]["tokens_processed"]
        for name, node in cluster.nodes().items()
    }
    return float(tokens["slowed"] / sum(tokens.values()))


def hold_back(pid: int) -> None:
    """Stops the process for two parts in three of the time.

    Busy loops on its core would not do, since Linux lets a process that often sleeps run ahead of them.
    """
    end_s = time.monotonic() + 4 * PHASE_S
    while time.monotonic() < end_s:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(2e-3)
        os.kill(pid, signal.SIGCONT)
        time.sleep(1e-3)


def main() -> int:
    model = import_model("distilbert/distilgpt2", "q8_0")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve(model, "--plan", cluster.plan(LAYOUT), "--no-prefix-cache", "--no-speculation")
        for core, name in enumerate(LAYOUT):
            cluster.worker(name, "--model", model, prefix=["taskset", "-c", str(core)])
        cluster.wait_for_layout(LAYOUT)
        equal = share_of_requests(cluster)
        brake = multiprocessing.Process(target=hold_back, args=(cluster.workers["slowed"].popen.pid,))
        brake.start()
        try:
            share_of_requests(cluster)
            slowed = share_of_requests(cluster)
        finally:
            brake.kill()
            brake.join()
            cluster.workers["slowed"].signal(signal.SIGCONT)
        speeds = {name: round(node["speed"], 2) for name, node in cluster.nodes().items()}
    print(
        f"Share of requests: {equal:.0%} at equal speed, {slowed:.0%} once slowed; measured speeds {speeds}"
    )
    return 0 if slowed < 0.75 * equal else 1


if __name__ == "__main__":
    sys.exit(main())
