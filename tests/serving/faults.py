"""A three-stage cluster with every stage held twice, and the faults that are done to it."""

import signal
import time
from dataclasses import dataclass
from pathlib import Path

from tests.serving.cluster import Cluster, wait_until
from tests.serving.network import HUB_ADDRESS, Network
from tests.serving.streams import Stream, prompts, results, stream_all

STAGES = {"first": (0, 2), "middle": (2, 4), "last": (4, 6)}
LAYOUT = {f"{stage}{replica}": layers for stage, layers in STAGES.items() for replica in (1, 2)}
FAULTS = ("kill", "freeze", "partition")
PHASES = ("prefill", "decode")
TOKENS = 24


@dataclass
class Outcome:
    texts: list[str]
    resumed: int
    noticed_s: float
    longest_pause_s: float


class FaultRig:
    """`model` must have six layers."""

    def __init__(self, cluster: Cluster, network: Network, model: Path) -> None:
        self.cluster = cluster
        self.network = network
        self.model = model
        # Without these two, a repeated prompt has no prefill, and a repetitive reply hardly any decode.
        plain = ["--no-prefix-cache", "--no-speculation"]
        cluster.serve(model, "--cluster-host", HUB_ADDRESS, "--plan", cluster.plan(LAYOUT), *plain)
        for name in LAYOUT:
            self.start(name)
        cluster.wait_for_layout(LAYOUT)
        self.undisturbed = results(self.streams())

    def start(self, name: str) -> None:
        self.cluster.worker(name, "--model", self.model, prefix=self.network.host(name))

    def streams(self) -> list[Stream]:
        return stream_all(self.cluster, prompts(16, sentences=3), TOKENS)

    def run(self, fault: str, stage: str, phase: str) -> Outcome:
        """Strikes the replica of `stage` that holds the most KV, then mends it."""
        cluster = self.cluster
        resumed = cluster.describe()["requests"]["resumed"]
        streams = self.streams()
        if phase == "decode":
            wait_until(lambda: all(stream.text for stream in streams), "every stream's first token")
        nodes = wait_until(lambda: self.busy_replicas(stage), "requests to be routed")
        victim = max(nodes, key=lambda name: nodes[name])
        if phase == "prefill" and all(stream.text for stream in streams):
            raise RuntimeError("the prompts were done before the fault")

        struck_s = time.monotonic()
        if fault == "partition":
            self.network.cut_off(victim)
        else:
            cluster.workers[victim].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        wait_until(lambda: victim not in cluster.nodes(), "the loss to be noticed")
        noticed_s = time.monotonic() - struck_s
        texts = results(streams)
        pause_s = max(stream.longest_pause_s(struck_s) for stream in streams)
        outcome = Outcome(texts, cluster.describe()["requests"]["resumed"] - resumed, noticed_s, pause_s)

        if fault == "partition":
            self.network.restore(victim)
        elif fault == "freeze":
            cluster.workers[victim].signal(signal.SIGCONT)
        else:
            self.start(victim)
        cluster.wait_for_layout(LAYOUT)
        return outcome

    def busy_replicas(self, stage: str) -> dict[str, int]:
        used = {name: node["kv_blocks_used"] for name, node in self.cluster.nodes().items()}
        return {name: blocks for name, blocks in used.items() if name.startswith(stage) and blocks}
