"""The steps of `make gpu-check` that race llama.cpp's server. They take turns, since each fills the GPU."""

import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from benchmarks.gpu.arrivals import Arrivals
from benchmarks.gpu.journal import Journal
from benchmarks.serving.results import HEADER, compare
from benchmarks.serving.rig import Rig, Server
from benchmarks.serving.servers import llama_cpp, new_cluster, server_of
from tests.serving.cluster import MILLRACE, wait_until

PROGRAMS = MILLRACE.parent
SHAPES = {"dense": "llama3.1-8b", "experts": "qwen3-30b-a3b", "hybrid": "qwen3.5-35b-a3b"}
KERNEL_THREADS = 16


@dataclass(frozen=True)
class Race:
    name: str
    streams: int
    context: int  # That each stream needs.
    rate: Callable[[Server, Path], float]  # Tokens of replies a second, unless the name says otherwise.
    target: float | None


def steady(arrivals: Arrivals, target: float | None, counts_prompts: bool = False) -> Race:
    def rate(server: Server, folder: Path) -> float:
        Arrivals(1, 1, arrivals.prompt_tokens, 2).send(server.url, folder)  # The kernels' first use.
        summary = arrivals.send(server.url, folder)
        return float(summary["prompt_tokens" if counts_prompts else "output_tokens"] / summary["duration_s"])

    streams = "1 stream" if arrivals.streams == 1 else f"{arrivals.streams} streams"
    name = f"{streams}, {arrivals.prompt_tokens} in and {arrivals.reply_tokens} out"
    return Race(
        name + ", prompt tokens" * counts_prompts,
        arrivals.streams,
        arrivals.prompt_tokens + arrivals.reply_tokens,
        rate,
        target,
    )


def deep_turn(depth: int, new_tokens: int, reply_tokens: int, target: float | None) -> Race:
    """The conversation so far is in the server's cache, and the turn is timed to its last token."""

    def rate(server: Server, _folder: Path) -> float:
        history = random.Random(1).choices(range(300, 1000), k=depth)
        list(server.stream(history, 1))
        rates = []
        for _ in range(3):
            history += random.Random(len(history)).choices(range(300, 1000), k=new_tokens)
            start_s = time.monotonic()
            list(server.stream(history, reply_tokens))
            rates.append(reply_tokens / (time.monotonic() - start_s))
        return statistics.median(rates)

    return Race(
        f"a turn {depth} deep, {new_tokens} in and {reply_tokens} out",
        1,
        depth + 3 * new_tokens + reply_tokens,
        rate,
        target,
    )


def gpu_races(small: bool) -> list[Race]:
    if small:
        return [
            *(steady(Arrivals(streams, 2, 24, 6), None) for streams in (1, 4, 12)),
            deep_turn(300, 20, 6, None),
        ]
    return [
        steady(Arrivals(1, 4), 1),
        steady(Arrivals(32, 3), 1.5),
        deep_turn(32_000, 900, 250, None),
        steady(Arrivals(256, 2), 1.5),
    ]


def ours(rig: Rig, gguf: Path, context: int, *flags: object) -> Server:
    cluster = new_cluster(rig)
    # Random weights repeat themselves, which would flatter speculation.
    cluster.serve(gguf, "--context", context, "--no-speculation")
    cluster.worker("only", "--model", gguf, "--threads", len(rig.cores), *flags)
    wait_until(cluster.healthy, "the worker to load", 300)
    return server_of(cluster)


def peer(rig: Rig, gguf: Path, race: Race, *flags: object) -> Server:
    """Each stream has a cache of its own, which is llama.cpp's quickest way with many."""
    cells = race.streams * -(-(race.context + 1) // 256) * 256
    return llama_cpp(
        rig, race.streams, "--ctx-size", cells, "--no-kv-unified", "--fit", "off", *flags, gguf=gguf
    )


def run_races(
    rig: Rig,
    journal: Journal,
    model: Sequence[object],
    races: Sequence[Race],
    own_flags: Sequence[object],
    peer_flags: Sequence[object],
) -> Iterator[bool]:
    folder = rig.folder()

    @cache
    def gguf() -> Path:
        path = folder / "random.gguf"
        subprocess.run([PROGRAMS / "random_model", str(model[0]), path, *map(str, model[1:])], check=True)
        return path

    def peer_rate(race: Race) -> float:
        with ExitStack() as stack:
            return race.rate(peer(replace(rig, stack=stack), gguf(), race, *peer_flags), folder)

    with ExitStack() as stack:
        server = cache(
            lambda: ours(replace(rig, stack=stack), gguf(), max(race.context for race in races), *own_flags)
        )

        def own_rate(race: Race) -> float:
            return race.rate(server(), folder)

        for race in races:
            rate = journal.once(f"Millrace, {race.name}", partial(own_rate, race))
            print(f"Millrace, {race.name}: {rate:.1f} tokens/s", flush=True)
    print(HEADER)
    for race in races:
        theirs = journal.once(f"llama.cpp, {race.name}", partial(peer_rate, race))
        row = compare(
            f"{model[0]}, {race.name}",
            [journal.results[f"Millrace, {race.name}"]],
            "llama.cpp",
            [theirs],
            race.target,
        )
        print(row, flush=True)
        yield row.meets_goal


def on_gpu(kind: str, rig: Rig, journal: Journal, device: str, small: bool) -> Iterator[bool]:
    model = [SHAPES[kind], "q4_0"]
    own_flags = ["--device", device]
    if small:
        model = (
            ["smollm2-135m", "q4_0", "4"] if kind == "dense" else [*model, "4" if kind == "hybrid" else "1"]
        )
        own_flags += ["--memory", "4GB"]
    peer_flags = [
        "--gpu-layers",
        999,
        "--split-mode",
        "none",
        "--flash-attn",
        "on",
        "--ubatch-size",
        128 if small else 2048,
    ]
    return run_races(rig, journal, model, gpu_races(small), own_flags, peer_flags)


def kernels(rig: Rig, journal: Journal, small: bool) -> Iterator[bool]:
    """Our CPU kernels and llama.cpp's, with more threads than they were tuned at."""
    rig = replace(rig, cores=rig.cores[:KERNEL_THREADS])
    prompt, reply = (64, 8) if small else (2000, 128)
    target = None if small else 1.0
    races = [
        steady(Arrivals(1, 3, 2, reply), target),
        steady(Arrivals(1, 3, prompt, 2), target, counts_prompts=True),
        steady(Arrivals(16, 2, 2, reply), target),
    ]
    print(f"Each side has {len(rig.cores)} threads.")
    model = [SHAPES["experts"], "q8_0", 1 if small else 12, "=q4_K"]
    return run_races(rig, journal, model, races, ["--device", "cpu"], ["--device", "none"])
