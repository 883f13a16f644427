"""Looks into the workers' stores of conversations, for tests and benchmarks."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.serving.cluster import Cluster, wait_until

SEGMENT_TOKENS = 64


def stored_files(cluster: Cluster, worker: str) -> list[Path]:
    return sorted(cluster.home(worker).glob("**/*.kv1"))


def whole_segments(cluster: Cluster, workers: Iterable[str], layers: int) -> int:
    """How many segments these workers hold between them, in every layer."""
    held: dict[str, set[int]] = defaultdict(set)
    for worker in workers:
        for path in stored_files(cluster, worker):
            name, begin, end = path.stem.split("-")
            held[name].update(range(int(begin), int(end)))
    return sum(len(own) == layers for own in held.values())


def wait_stored(cluster: Cluster, workers: Iterable[str], tokens: int) -> None:
    """Waits until these workers have written `tokens` tokens between them, and have no write waiting."""
    names = list(workers)
    layers = max(layers[1] for layers in cluster.layout().values())

    def is_written() -> bool:
        written = [sum(path.stat().st_size for path in stored_files(cluster, name)) for name in names]
        nodes = cluster.nodes()
        return whole_segments(cluster, names, layers) >= tokens // SEGMENT_TOKENS and written == [
            nodes[name]["stored_bytes"] for name in names
        ]

    wait_until(is_written, f"{names} to store {tokens} tokens")


def counter(cluster: Cluster, *names: str) -> int:
    """The sum of some of the counts that /cluster gives under `requests`."""
    counts = cluster.describe()["requests"]
    return sum(int(counts[name]) for name in names)


def restored_tokens(cluster: Cluster) -> int:
    return counter(cluster, "restored_tokens", "fetched_tokens")


def evict_everything(cluster: Cluster) -> None:
    """Fills the workers' memory with other sequences, of which a stage holds at most 1,024."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda salt: cluster.complete([5] * 17, 1, cache_salt=str(salt)), range(1100)))
