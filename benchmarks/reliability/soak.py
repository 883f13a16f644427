"""Serves streams while a worker is killed or joins every 20 s, then watches the idle cluster."""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tests.serving.cluster import Cluster, Process, import_model, wait_until
from tests.serving.streams import Stream, prompts, results, stream_all

TOKENS = 32
IDLE_S = 20
# Small enough that the prefix cache fills early, and that no worker can hold all six layers.
WORKER_FLAGS = ("--max-layers", "4", "--memory", "330MB")


class Clients:
    """Each asks again and again, and compares the reply with the undisturbed one."""

    def __init__(self, cluster: Cluster, think_s: float) -> None:
        self.cluster = cluster
        self.think_s = think_s
        texts = prompts(16)
        self.expected = dict(zip(texts, results(stream_all(cluster, texts, TOKENS)), strict=True))
        self.outcomes: list[str] = []
        self.stopping = threading.Event()
        self.threads = [threading.Thread(target=self.ask, args=(seed,), daemon=True) for seed in range(4)]
        for thread in self.threads:
            thread.start()

    def ask(self, seed: int) -> None:
        chance = random.Random(seed)
        while not self.stopping.wait(chance.uniform(0, 2 * self.think_s)):
            prompt = chance.choice(list(self.expected))
            try:
                same = Stream(self.cluster, prompt, TOKENS).result() == self.expected[prompt]
                self.outcomes.append("identical" if same else "different text")
            except RuntimeError as error:
                self.outcomes.append(f"failed: {error}")

    def stop(self) -> Counter[str]:
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        return Counter(self.outcomes)


def disturb(cluster: Cluster, model: Path, chance: random.Random, step: int) -> str:
    """Keeps two to four workers. The first is never killed, so that its memory can be watched."""
    if len(cluster.workers) == 2 or (len(cluster.workers) == 3 and chance.random() < 0.5):
        cluster.worker(f"w{step}", "--model", model, *WORKER_FLAGS)
        return "joins"
    victim = chance.choice(list(cluster.workers)[1:])
    # At least one stream is under way at every kill.
    stream = Stream(cluster, prompts(1)[0], 4 * TOKENS)
    wait_until(lambda: stream.text or not stream.is_alive(), "a stream to begin")
    cluster.workers.pop(victim).kill()
    stream.result()
    return "kills"


def overhead_mb(cluster: Cluster, name: str) -> float:
    """What a worker holds besides its layers and its KV in use, which both change with the plan.

    Blocks that were used and freed stay resident, so the least of several samples is the one to compare.
    """
    node = cluster.nodes()[name]
    kv_bytes = node["kv_bytes"] * node["kv_blocks_allocated"] / max(1, node["kv_blocks"])
    return float(cluster.workers[name].memory_bytes() - node["weight_bytes"] - kv_bytes) / 1e6


def idle_shares(processes: list[Process]) -> list[float]:
    time.sleep(3)
    before = [process.cpu_s() for process in processes]
    time.sleep(IDLE_S)
    return [(process.cpu_s() - start_s) / IDLE_S for process, start_s in zip(processes, before, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--think", type=float, default=1, help="mean seconds between a client's requests")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    model = import_model("distilbert/distilgpt2", "f32")
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve(model, "--wait-for", 3, "--context", 256)
        for name in ("steady", "a", "b"):
            cluster.worker(name, "--model", model, *WORKER_FLAGS)
        clients = Clients(cluster, options.think)
        changes: Counter[str] = Counter()
        coordinator_mb, worker_mb = [], []
        start_s = time.monotonic()
        for step in range(1, round(3 * options.minutes) + 1):
            time.sleep(max(0, start_s + 20 * step - time.monotonic()))
            coordinator_mb.append(cluster.coordinator.memory_bytes() / 1e6)
            worker_mb.append(overhead_mb(cluster, "steady"))
            changes[disturb(cluster, model, chance, step)] += 1
            print(f"{20 * step} s: {len(clients.outcomes)} replies, {cluster.layout()}", file=sys.stderr)
        outcomes = clients.stop()
        time.sleep(5)
        idle = idle_shares([cluster.coordinator, *cluster.workers.values()])
        nodes = cluster.nodes()
        tidy = set(nodes) == set(cluster.workers) and all(
            node["kv_blocks_used"] == 0 and node["kv_blocks_allocated"] == node["kv_blocks_cached"]
            for node in nodes.values()
        )
        resumed = cluster.describe()["requests"]["resumed"]
        print(f"{dict(changes)}; replies: {dict(outcomes)}; resumed: {resumed}")

    quarter = max(1, len(coordinator_mb) // 4)
    early, late = (statistics.median(part) for part in (coordinator_mb[:quarter], coordinator_mb[-quarter:]))
    print(f"Coordinator memory, first and last quarter: {early:.1f} MB, {late:.1f} MB")
    first, last = min(worker_mb[:quarter]), min(worker_mb[-quarter:])
    print(
        f"A worker's memory beyond its layers and KV, first and last quarter: {first:.1f} MB, {last:.1f} MB"
    )
    print(
        f"Idle CPU: coordinator {idle[0]:.2%}, workers at most {max(idle[1:]):.2%}, together {sum(idle):.2%}"
    )
    print(f"No ghost worker and no leaked KV block: {tidy}")
    passed = set(outcomes) == {"identical"} and late < 1.05 * early and last < first + 10 and max(idle) < 0.01
    return 0 if passed and tidy else 1


if __name__ == "__main__":
    sys.exit(main())
