"""Serves two models and batches while a worker is killed, sleeps or joins every 20 s, then lies idle."""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks.pool.batches import client_of
from tests.serving.cluster import Cluster, Process, import_model, wait_until
from tests.serving.streams import Stream, prompts, results, stream_all

TOKENS = 32
IDLE_S = 20
BATCH_LINES = 4
SLEEP_S = (3, 18)  # Some sleeps end before the other workers take over, and some after.
# Small enough that the prefix cache fills early, and that no worker can hold all six layers.
WORKER_FLAGS = ("--max-layers", "4", "--memory", "450MB")


class Clients:
    """Each asks again and again, and compares the reply with the undisturbed one."""

    def __init__(self, cluster: Cluster, models: list[Path], think_s: float) -> None:
        self.cluster = cluster
        self.think_s = think_s
        self.expected: dict[tuple[str, str], str] = {}
        for model in map(str, models):
            replies = results(stream_all(cluster, prompts(16), TOKENS, model=model))
            self.expected |= {
                (model, prompt): reply for prompt, reply in zip(prompts(16), replies, strict=True)
            }
        self.batches: list[str] = []
        self.outcomes: list[str] = []
        self.stopping = threading.Event()
        self.threads = [threading.Thread(target=self.ask, args=(seed,), daemon=True) for seed in range(4)]
        for thread in self.threads:
            thread.start()

    def ask(self, seed: int) -> None:
        chance = random.Random(seed)
        while not self.stopping.wait(chance.uniform(0, 2 * self.think_s)):
            model, prompt = chance.choice(list(self.expected))
            try:
                same = (
                    Stream(self.cluster, prompt, TOKENS, model=model).result() == self.expected[model, prompt]
                )
                self.outcomes.append("identical" if same else "different text")
            except RuntimeError as error:
                self.outcomes.append(f"failed: {error}")

    def submit_batch(self, model: Path) -> None:
        lines = [
            {"custom_id": prompt, "method": "POST", "url": "/v1/completions"}
            | {"body": self.cluster.request(prompt, TOKENS) | {"model": str(model), "ignore_eos": True}}
            for prompt in prompts(BATCH_LINES)
        ]
        client = client_of(self.cluster)
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        self.batches.append(batch.id)

    def check_batch(self, batch: str) -> None:
        client = client_of(self.cluster)
        done = wait_until(lambda: client.batches.retrieve(batch).output_file_id, "a batch to end", 300)
        lines = [json.loads(line) for line in client.files.content(done).text.splitlines()]
        self.outcomes += ["failed: a batch's line"] * (BATCH_LINES - len(lines))
        for line in lines:
            body = line["response"]["body"]
            same = body["choices"][0]["text"] == self.expected[body["model"], line["custom_id"]]
            self.outcomes.append("identical" if same else "different text")

    def stop(self) -> Counter[str]:
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        for batch in self.batches:
            self.check_batch(batch)
        return Counter(self.outcomes)


def start_worker(cluster: Cluster, name: str, models: list[Path]) -> None:
    cluster.worker(name, *(f"--model={model}" for model in models), *WORKER_FLAGS)


def disturb(cluster: Cluster, models: list[Path], chance: random.Random, step: int) -> str:
    """Keeps two to four workers. The first is never killed, so that its memory can be watched."""
    if step % 3 == 0:
        sleeper = chance.choice(list(cluster.workers.values()))
        sleeper.signal(signal.SIGSTOP)
        time.sleep(chance.uniform(*SLEEP_S))
        sleeper.signal(signal.SIGCONT)
        return "sleeps"
    if len(cluster.workers) == 2 or (len(cluster.workers) == 3 and chance.random() < 0.5):
        start_worker(cluster, f"w{step}", models)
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

    def held_bytes() -> float | None:
        """None while a stage is being loaded, when only some of its weights are resident."""
        nodes = [node for node in cluster.describe()["nodes"] if node["name"] == name]
        if any(node["state"] == "loading" for node in nodes):
            return None
        return sum(
            float(
                node["weight_bytes"]
                + node["kv_bytes"] * node["kv_blocks_allocated"] / max(1, node["kv_blocks"])
            )
            for node in nodes
        )

    for _ in range(500):
        before, resident, after = held_bytes(), cluster.workers[name].memory_bytes(), held_bytes()
        if before is not None and after is not None:
            return (resident - min(before, after)) / 1e6
        time.sleep(0.2)
    raise TimeoutError(f"{name} never finished loading")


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
    models = [import_model("distilbert/distilgpt2", "f32"), import_model("distilbert/distilgpt2", "q8_0")]
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve(models[0], models[1], "--wait-for", 3, "--context", 256)
        for name in ("steady", "a", "b"):
            start_worker(cluster, name, models)
        clients = Clients(cluster, models, options.think)
        changes: Counter[str] = Counter()
        coordinator_mb, worker_mb = [], []
        start_s = time.monotonic()
        for step in range(1, round(3 * options.minutes) + 1):
            time.sleep(max(0, start_s + 20 * step - time.monotonic()))
            coordinator_mb.append(cluster.coordinator.memory_bytes() / 1e6)
            worker_mb.append(overhead_mb(cluster, "steady"))
            clients.submit_batch(chance.choice(models))
            changes[disturb(cluster, models, chance, step)] += 1
            print(f"{20 * step} s: {len(clients.outcomes)} replies, {cluster.layout()}", file=sys.stderr)
        outcomes = clients.stop()
        time.sleep(5)
        idle = idle_shares([cluster.coordinator, *cluster.workers.values()])
        tidy = set(cluster.nodes()) == set(cluster.workers) and all(
            node["kv_blocks_used"] == 0 and node["kv_blocks_allocated"] == node["kv_blocks_cached"]
            for node in cluster.describe()["nodes"]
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
