"""Millrace against itself: scaling, unequal workers and memory."""

import statistics
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.serving.results import Row, compare, cpu_note, rates, ratios, spread
from benchmarks.serving.rig import CLOSE_CALL, SLOWED, TOOLS, Rig, Run
from benchmarks.serving.servers import PLAIN, layers_of, new_cluster, one_worker, server_of, two_workers
from tests.serving.cluster import import_model, wait_until


def scaling(rig: Rig) -> Iterator[Row]:
    gguf = import_model("openai-community/gpt2", "q8_0")
    pair = two_workers(rig, gguf)
    lone = [server_of(one_worker(rig, gguf, 1, rig.pin(core))) for core in range(2)]

    def apart() -> list[Run]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda server: server.load(16, 4), lone))

    split = server_of(pair)
    runs = rig.interleave(
        {"apart": apart, "one": lambda: [lone[0].load(32, 4)], "two": lambda: [split.load(32, 4)]}, CLOSE_CALL
    )
    ceiling, one, two = ([sum(rates(together)) for together in side] for side in runs.values())
    note = f"{cpu_note([run for (run,) in runs['two']])}; layers {sorted(pair.layout().values())}"
    yield compare("GPT-2, two workers, 32 streams", two, "one worker", one, 1.6, note)
    yield compare("GPT-2, two separate servers, 16 streams each", ceiling, "one worker", one, None)


def unequal(rig: Rig) -> Iterator[Row]:
    gguf = rig.gguf
    layers = layers_of(gguf)
    planned = two_workers(rig, gguf, second=SLOWED)
    # The fast worker gets the head, which is the better of the two even splits.
    halves = new_cluster(rig).plan({"second": (0, layers // 2), "first": (layers // 2, layers)})
    clusters = {
        "planned": planned,
        "even": two_workers(rig, gguf, [*PLAIN, "--plan", halves], second=SLOWED),
        "fast": one_worker(rig, gguf, 1, rig.pin(0)),
        "slow": one_worker(rig, gguf, 1, [*rig.pin(1), *SLOWED]),
    }
    # A lone worker never idles, so one request a stream gives its rate.
    runs = rig.interleave(
        {name: partial(server_of(c).load, 32, len(c.workers)) for name, c in clusters.items()}, CLOSE_CALL
    )
    ours, even, fast, slow = (rates(runs[name]) for name in clusters)
    setting = f"One worker {statistics.median(ratios(fast, slow)):.1f} times slower, 32 streams"
    added = [a + b for a, b in zip(fast, slow, strict=True)]
    yield compare(
        setting, ours, "their own rates, added", added, 0.8, f"layers {sorted(planned.layout().values())}"
    )
    yield compare(setting, ours, "an even split", even, 1.5)


def memory(rig: Rig) -> Iterator[Row]:
    """Weights cross the network, and there are more requests than the KV budget holds."""
    cluster = new_cluster(rig)
    cluster.serve(rig.gguf, "--wait-for", 2, "--context", 1024)
    for index in range(2):
        flags = ["--device", "cpu", "--memory", "300MB", "--max-layers", layers_of(rig.gguf) - 1]
        cluster.worker(f"worker-{index}", *flags, prefix=rig.pin(index))
    server_of(cluster).load(64, 1, 240, 16)
    nodes = cluster.nodes()
    peaks = [cluster.workers[name].memory_bytes("VmHWM") / 1e6 for name in nodes]
    budgets = [(node["weight_bytes"] + node["kv_bytes"]) / 1e6 for node in nodes.values()]
    excess = max(peak - budget for peak, budget in zip(peaks, budgets, strict=True))
    setting = "A worker's peak memory above its layers and KV budget, MB"
    yield Row(
        setting,
        f"{spread(peaks)} MB",
        f"layers and KV: {spread(budgets)}",
        [excess],
        at_most=150,
        floor_margin=0,
    )


def large(rig: Rig) -> Iterator[Row]:
    """gpt-oss-20b's shape with random weights, over two workers that may each use 60% of its size."""
    gguf = rig.folder() / "gpt-oss-20b.gguf"
    subprocess.run([TOOLS / "random_model", "gpt-oss-20b", gguf], check=True)
    size = gguf.stat().st_size
    cluster = new_cluster(rig)
    cluster.serve(gguf, "--wait-for", 2)
    for index in range(2):
        flags = ["--device", "cpu", "--memory", f"{size * 6 // 10}B", "--model", gguf]
        cluster.worker(f"worker-{index}", *flags, prefix=rig.pin(index))
    wait_until(cluster.healthy, "the workers to load", 600)
    server_of(cluster).load(4, 1, 512, 16)
    for name, node in sorted(cluster.nodes().items(), key=lambda item: item[1]["layers"]):
        peak, weights, caches = (
            cluster.workers[name].memory_bytes("VmHWM"),
            node["weight_bytes"],
            node["kv_bytes"],
        )
        # A cache takes memory only as it is written, and two cores would need hours to fill these.
        plan = weights + caches * node["kv_blocks_allocated"] / node["kv_blocks"]
        yield Row(
            f"Peak memory with layers {node['layers']} of a {size / 1e9:.1f} GB expert model",
            f"{peak / 1e9:.2f} GB",
            f"its plan for this load: {plan / 1e9:.2f} GB",
            [peak / plan],
            0.9,
            1.1,
            f"{(weights + caches) / 1e9:.2f} GB with full caches",
            floor_margin=0,
        )
