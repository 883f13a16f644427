"""`millrace simulate` against real and timed workers, and the coordinator's own cost."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.serving.results import Row, rates, ratios, spread
from benchmarks.serving.rig import CLOSE_CALL, LINK_BYTES_PER_S, ROUND_TRIP_S, SLOWED, Rig, Run
from benchmarks.serving.servers import PLAIN, layers_of, new_cluster, server_of, two_workers
from tests.serving.cluster import MILLRACE, Cluster

Summary = dict[str, Any]
LOOPBACK = '{ bandwidth = "10Gbit/s", latency = "0.05ms" }'
SLOW_LINK = f'{{ bandwidth = "{LINK_BYTES_PER_S / 1e6}MB/s", latency = "{ROUND_TRIP_S / 2}s" }}'


def profile(rig: Rig, gguf: Path, prefixes: Mapping[str, Sequence[str]]) -> Path:
    """Profiles each machine type at once: in use, too, the workers share the memory bus."""
    folder = rig.folder()
    command = [
        MILLRACE,
        "profile",
        gguf,
        "--device",
        "cpu",
        "--threads",
        1,
        "--duration",
        "2s",
        "-o",
        folder,
    ]
    for process in [rig.start(*prefix, *command, "--type", name) for name, prefix in prefixes.items()]:
        if process.wait() != 0:
            raise RuntimeError(process.log)
    return folder


def simulate(
    cluster: Cluster,
    profiles: Path,
    network: str,
    streams: int,
    waves: int,
    tokens: tuple[int, int] = (64, 64),
) -> Summary:
    """What Server.load() would measure."""
    lengths = cluster.folder / "lengths.csv"
    lengths.write_text(f"input_tokens,output_tokens\n{tokens[0]},{tokens[1]}\n")
    load = {"lengths": lengths, "context": 512, "concurrency": streams, "requests": streams * waves}
    return simulate_load(cluster, profiles, network, load)


def simulate_load(cluster: Cluster, profiles: Path, network: str, load: Mapping[str, object]) -> Summary:
    """Simulates the cluster's layout with these flags. A worker's type is its name, up to any hyphen."""
    nodes = cluster.nodes()
    machines = [
        f'{{ name = "{name}", device = "{name.split("-")[0]}", memory = "{node["memory_bytes"]}B" }}'
        for name, node in nodes.items()
    ]
    description = cluster.folder / "cluster.toml"
    description.write_text(f"network = {network}\nmachines = [{', '.join(machines)}]\n")
    layout = cluster.folder / "layout.json"
    placements = [
        {key: node[key] for key in ("name", "layers", "pipeline", "group", "share")}
        for node in nodes.values()
    ]
    layout.write_text(json.dumps({"version": 1, "nodes": placements}))
    flags = {
        "model": cluster.model,
        "plan": layout,
        "profiles": profiles,
        "activations": 32,
        "warmup": "0s",
        **load,
    }
    command = [
        str(MILLRACE),
        "simulate",
        str(description),
        "--json",
        *(f"--{key}={value}" for key, value in flags.items()),
    ]
    return dict(json.loads(subprocess.check_output(command)))


def accuracy(
    setting: str, predicted: Sequence[Summary], real: Sequence[Run], latency: bool = True
) -> Iterator[Row]:
    def row(what: str, said: list[float], seen: list[float], tolerance: float) -> Row:
        cells = f"{setting}: {what}", f"simulated: {spread(said, 1)}", f"real: {spread(seen, 1)}"
        return Row(*cells, ratios(said, seen), 1 - tolerance, 1 + tolerance)

    def gaps_ms(summaries: Sequence[Summary]) -> list[float]:
        return [1e3 * summary["token_gap_s"]["p50"] for summary in summaries]

    yield row("tokens/s", [summary["decode_tokens_per_s"] for summary in predicted], rates(real), 0.10)
    if latency:
        yield row("median token gap, ms", gaps_ms(predicted), gaps_ms([run.summary for run in real]), 0.15)


def predict_pair(rig: Rig, setting: str, slow_link: bool, second: Sequence[str]) -> Iterator[Row]:
    cluster = two_workers(rig, rig.gguf, slow_link=slow_link, second=second)
    server = server_of(cluster)
    predicted, real = [], []
    for _ in range(CLOSE_CALL * rig.repeats):
        profiles = profile(rig, rig.gguf, {"first": rig.pin(0), "second": [*rig.pin(1), *second]})
        real.append(server.load(32))
        predicted.append(simulate(cluster, profiles, SLOW_LINK if slow_link else LOOPBACK, 32, 2))
    yield from accuracy(setting, predicted, real)


def prediction(rig: Rig) -> Iterator[Row]:
    yield from predict_pair(rig, "Two workers", False, ())
    yield from predict_pair(rig, "Two workers, 20 ms", True, ())
    yield from predict_pair(rig, "Unequal workers", False, SLOWED)


def imagined_profiles(rig: Rig, slowness: Mapping[str, float]) -> Path:
    """Accelerators whose layer takes `slowness` times 100 µs, and 5 µs more for each token."""
    folder = rig.folder()
    for name, factor in slowness.items():
        curve = [[tokens, factor * (100e-6 + 5e-6 * tokens)] for tokens in (1, 2048)]
        (folder / name).mkdir()
        (folder / name / "profile.json").write_text(
            json.dumps({"version": 1, "decode": curve, "prompt": curve})
        )
    return folder


def timed_cluster(rig: Rig, profiles: Path, each: int, most_layers: int) -> Cluster:
    types = sorted(path.name for path in profiles.iterdir())
    cluster = new_cluster(rig)
    cluster.serve(rig.gguf, "--wait-for", each * len(types), *PLAIN)
    for name in types:
        for index in range(each):
            flags = [
                "--timed",
                profiles / name,
                "--timed-width",
                32,
                "--max-layers",
                most_layers,
                "--memory",
                "4GB",
            ]
            cluster.worker(f"{name}-{index}", *flags)
    cluster.wait_healthy()
    return cluster


def rehearsal(rig: Rig) -> Iterator[Row]:
    profiles = imagined_profiles(rig, {"fast": 10, "middling": 20, "slow": 40})
    predicted, real, serving = [], [], []
    for _ in range(rig.repeats):  # Each start measures the links anew, and so may choose another plan.
        with timed_cluster(rig, profiles, 8, layers_of(rig.gguf) // 5) as cluster:
            real.append(server_of(cluster).load(64, 1))
            predicted.append(simulate(cluster, profiles, LOOPBACK, 64, 1))
            serving.append(len(cluster.layout()))
    yield from accuracy(f"Timed rehearsal, {min(serving)} of 24 workers serving", predicted, real, False)


def coordinator(rig: Rig) -> Iterator[Row]:
    """Timed workers compute nothing, so that 20 fit beside the coordinator."""
    half = layers_of(rig.gguf) // 2
    clusters = {
        count: timed_cluster(rig, imagined_profiles(rig, {"timed": 1}), count, half) for count in (2, 20)
    }
    runs = rig.interleave(
        {str(count): partial(server_of(c).load, 256, 1, 16, 128) for count, c in clusters.items()},
        CLOSE_CALL,
    )
    few, many = ([1e6 * run.front_cpu_s / run.summary["output_tokens"] for run in runs[key]] for key in runs)
    for count, costs in zip(clusters, (few, many), strict=True):
        setting = f"Coordinator's CPU a token, µs, 256 streams, {len(clusters[count].layout())} timed workers"
        yield Row(setting, f"at {spread(rates(runs[str(count)]))} a second", "", costs, at_most=50)
    yield Row(
        "The same, 20 workers over 2", f"{spread(many)} µs", f"{spread(few)} µs", ratios(many, few), at_most=1
    )
