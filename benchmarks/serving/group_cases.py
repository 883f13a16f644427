"""What a second one-core worker does for a single stream."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.serving import loads
from benchmarks.serving import tuned_peer as peer
from benchmarks.serving.format_cases import race
from benchmarks.serving.models import Model, model_named
from benchmarks.serving.prediction_cases import profile, simulate
from benchmarks.serving.results import Row, compare, ratios, spread
from benchmarks.serving.rig import CLOSE_CALL, TOOLS, Rig, Server
from benchmarks.serving.servers import PLAIN, llama_cpp_rpc, one_worker, pair, server_of, two_workers
from tests.serving.cluster import Cluster

FAST_BYTES_PER_S = 1.25e9
ROUND_TRIPS_S = (0, 0.001, 0.003, 0.01, 0.05)
# With what the stops themselves cost, this is about twice as slow.
HALVED = [str(TOOLS / "throttle"), "1.8"]
TENSOR_SPLIT = ["--split-mode", "tensor"]


def layout_of(cluster: Cluster) -> str:
    nodes = [node for node in cluster.nodes().values() if node["state"] == "serving"]
    if nodes[0]["group"]:
        return "a group, " + ":".join(str(node["share"]) for node in nodes)
    if len(nodes) == 1:
        return "one worker"
    return "replicas" if nodes[0]["layers"] == nodes[1]["layers"] else "a pipeline"


def against_one(
    rig: Rig,
    model: Model,
    setting: str,
    alone: Server,
    target: float,
    round_trip_s: float = 0,
    second: Sequence[str] = (),
) -> Iterator[Row]:
    """The planner is left to choose. The simulator gets its choice, and new profiles in each round."""
    rate = partial(loads.decode_rate, model, 1)
    cluster = pair(rig, model.path, PLAIN, (round_trip_s, FAST_BYTES_PER_S) if round_trip_s else None, second)
    network = f'{{ bandwidth = "10Gbit/s", latency = "{round_trip_s / 2 + 20e-6:f}s" }}'

    def predicted() -> float:
        profiles = profile(rig, model.path, {"first": rig.pin(0), "second": [*rig.pin(1), *second]})
        lengths = loads.SHORT_PROMPT_TOKENS, 2 * loads.REPLY_TOKENS
        return float(simulate(cluster, profiles, network, 1, 4, lengths)["decode_tokens_per_s"])

    # The cores share a memory bus, so this is about the most that they can do for one stream.
    threads = server_of(one_worker(rig, model.path, 2))
    for server in (threads, server_of(cluster), server_of(cluster)):
        rate(server)
    sides: dict[str, Callable[[], float]] = {
        "alone": partial(rate, alone),
        "pair": partial(rate, server_of(cluster)),
        "threads": partial(rate, threads),
        "said": predicted,
    }
    runs = rig.interleave(sides, CLOSE_CALL)
    ceiling = f"; one worker with two threads gains {spread(ratios(runs['threads'], runs['alone']), 2)}"
    yield compare(
        setting,
        runs["pair"],
        "one worker",
        runs["alone"],
        target,
        layout_of(cluster) + ("" if second else ceiling),
    )
    cells = f"{setting}, predicted", f"simulated: {spread(runs['said'])}", f"real: {spread(runs['pair'])}"
    yield Row(*cells, ratios(runs["said"], runs["pair"]), 0.85, 1.15)


def group(rig: Rig, name: str) -> Iterator[Row]:
    model = model_named(rig, name)
    rate = partial(loads.decode_rate, model, 1)
    alone = server_of(one_worker(rig, model.path, 1, rig.pin(0)))
    rate(alone)

    def fresh(stack: ExitStack) -> Rig:
        return replace(rig, stack=stack)

    with ExitStack() as stack:
        yield from against_one(
            fresh(stack), model, f"{name}, one stream, two workers", alone, 1.7 if name == "dense" else 1.5
        )

    def start(rig: Rig, flags: peer.Flags) -> Server:
        return llama_cpp_rpc(rig, 1, *flags, gguf=model.path)

    flags = peer.best_flags(
        rig, f"{name}, group", [TENSOR_SPLIT, peer.HEAD_IN_SERVER], start, rate, exclusive=True
    )
    with ExitStack() as stack:
        ours = server_of(pair(fresh(stack), model.path, PLAIN))
        mine, theirs = race(rig, ours, partial(start, flags=flags), rate)
    note = f"peer: {' '.join(flags) or 'defaults'}"
    yield compare(f"{name}, one stream, two workers", mine, "llama.cpp RPC", theirs, 1.15, note)
    if name != "dense":
        return

    with ExitStack() as stack:
        yield from against_one(fresh(stack), model, "dense, one stream, 0.3 ms", alone, 1.5, 0.3e-3)
    with ExitStack() as stack:
        slow = server_of(one_worker(fresh(stack), model.path, 1, [*rig.pin(1), *HALVED]))
        runs = rig.interleave({"fast": partial(rate, alone), "slow": partial(rate, slow)})
    slowdown = statistics.median(ratios(runs["fast"], runs["slow"]))
    with ExitStack() as stack:
        setting = f"dense, one stream, one worker {slowdown:.1f} times slower"
        yield from against_one(fresh(stack), model, setting, alone, 1.25, second=HALVED)


def round_trips(rig: Rig) -> Iterator[Row]:
    model = model_named(rig, "dense")

    def rate(server: Server) -> float:
        prompt = loads.tokens(model, loads.SHORT_PROMPT_TOKENS)
        return loads.REPLY_TOKENS / loads.complete(server, prompt, loads.REPLY_TOKENS)[0]

    for round_trip_s in ROUND_TRIPS_S:
        with ExitStack() as stack:
            start = partial(pair, replace(rig, stack=stack), model.path)
            link = (round_trip_s, FAST_BYTES_PER_S) if round_trip_s else None
            clusters = {
                "default": start(PLAIN, link),
                "a forced group": start([*PLAIN, "--tensor-parallel", 2], link),
                "a forced pipeline": start(PLAIN, link, worker_flags=["--max-layers", 2]),
            }
            for cluster in clusters.values():
                loads.complete(server_of(cluster), [300, 301], 2)
            runs = rig.interleave({name: partial(rate, server_of(one)) for name, one in clusters.items()})
            ours = runs.pop("default")
            best = max(runs, key={name: statistics.median(run) for name, run in runs.items()}.__getitem__)
            setting = f"dense, one stream, {1e3 * round_trip_s:g} ms, default flags"
            yield compare(setting, ours, best, runs[best], 0.95, layout_of(clusters["default"]))


def pipelined_prompt(rig: Rig, name: str) -> Iterator[Row]:
    """One round, since it takes long enough to average out the noise."""
    model = model_named(rig, name)
    flags = ["--context", loads.LONG_PROMPT_TOKENS + 96, "--no-prefix-cache"]
    cluster = two_workers(rig, model.path, flags)
    rates = []
    for server in (server_of(cluster), server_of(one_worker(rig, model.path, 1, rig.pin(0), flags))):
        loads.complete(server, [300, 301], 2)
        rates.append(
            loads.LONG_PROMPT_TOKENS
            / loads.complete(server, loads.tokens(model, loads.LONG_PROMPT_TOKENS), 1)[0]
        )
    setting = f"{name}, a prompt of {loads.LONG_PROMPT_TOKENS} tokens, as a pipeline"
    yield compare(
        setting, rates[:1], "one worker", rates[1:], 1.8, f"layers {sorted(cluster.layout().values())}"
    )
