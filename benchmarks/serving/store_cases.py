"""What the store of conversations saves after each event, and what it costs when nothing goes wrong."""

import bisect
import csv
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.serving import loads
from benchmarks.serving.models import Model, model_named
from benchmarks.serving.prediction_cases import profile, simulate_load
from benchmarks.serving.results import Row, ratios, spread
from benchmarks.serving.rig import BUILD, LINK_BYTES_PER_S, Rig
from benchmarks.serving.servers import PAIR, join, layers_of, new_cluster, server_of
from tests.serving.cluster import MILLRACE, Cluster, wait_until
from tests.serving.stores import counter, evict_everything, restored_tokens, stored_files, wait_stored
from tests.serving.streams import Stream

DEPTH = 32_000
CONTEXT = 36_864
ROUND_TRIP_S = 0.0005
NEW_TOKENS = 50
# A reply must outlast the loading of a model.
LONG_REPLY_TOKENS = {"experts": 400, "hybrid": 1000}
TURN_TOKENS = (900, 250)  # An agent's median turn, in and out.

RECORDED = BUILD.parent.parent / "shared" / "conversations" / "claude-code.csv"
SCALE = 8
REPLAY_CONTEXT = 131_072 // SCALE
REPLAYED_CONVERSATIONS = 8


class Pipeline:
    """Two one-core workers with half of the layers each, in folders of their own, at 1 Gbit/s."""

    def __init__(self, rig: Rig, model: Model, context: int = CONTEXT) -> None:
        self.rig = rig
        self.model = model
        self.context = context
        self.cluster = new_cluster(rig)
        self.layers = layers_of(model.path)
        self.layout = {"first": (0, self.layers // 2), "second": (self.layers // 2, self.layers)}

    def start(self, *worker_flags: object) -> Cluster:
        # A model with random weights repeats itself, which would flatter drafts.
        flags = ["--context", self.context, "--no-speculation", "--no-keep-alive"]
        self.cluster.serve(self.model.path, "--plan", self.cluster.plan(self.layout), *flags)
        for name in PAIR:
            self.join(name, *worker_flags)
        self.cluster.wait_for_layout(self.layout)
        return self.cluster

    def join(self, name: str, *flags: object) -> None:
        join(self.rig, self.cluster, name, (ROUND_TRIP_S, LINK_BYTES_PER_S), flags)

    def restart_cold(self) -> None:
        """Kills every process, and drops the weights and the stores from the page cache."""
        self.cluster.kill_all()
        os.sync()
        for path in [self.model.path, *(path for name in PAIR for path in stored_files(self.cluster, name))]:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.start()

    def lose_second(self, how: signal.Signals) -> None:
        self.cluster.workers["second"].signal(how)
        self.cluster.workers["second"].wait()
        shutil.rmtree(self.cluster.home("second"))
        self.cluster.wait_for_layout({"first": (0, self.layers)})

    def regain_second(self) -> None:
        self.join("second")
        self.cluster.wait_for_layout(self.layout)


class Turn(Stream):
    """A greedy reply with its log-probabilities, which show a wrong KV even where the text does not."""

    def __init__(self, cluster: Cluster, prompt: list[int], tokens: int) -> None:
        self.start_s = time.monotonic()
        super().__init__(cluster, prompt, tokens, logprobs=0)

    def finished(self) -> "Turn":
        self.result()
        return self

    def check_against(self, undisturbed: "Turn") -> None:
        if (self.result(), self.logprobs) != (undisturbed.result(), undisturbed.logprobs):
            raise RuntimeError("the reply is not that of the cluster without a store")


def cost_rows(rig: Rig, model: Model, history: list[int], ours: Cluster, plain: Cluster) -> Iterator[Row]:
    def take_turn(cluster: Cluster, source: random.Random) -> Turn:
        return Turn(cluster, history + loads.tokens(model, TURN_TOKENS[0], source), TURN_TOKENS[1]).finished()

    def p99_gap_ms(turn: Turn) -> float:
        gaps = [later - earlier for earlier, later in pairwise(turn.arrivals_s)]
        return 1e3 * statistics.quantiles(gaps, n=100, method="inclusive")[-1]

    sides = {
        "on": partial(take_turn, ours, random.Random(1)),
        "off": partial(take_turn, plain, random.Random(1)),
    }
    turns = rig.interleave(sides)
    for on, off in zip(*turns.values(), strict=True):
        on.check_against(off)
    measures: dict[str, tuple[Callable[[Turn], float], float]] = {
        "a turn's time, s": (lambda turn: turn.arrivals_s[-1] - turn.start_s, 1.03),
        "its p99 gap, ms": (p99_gap_ms, 1.05),
    }
    for what, (measure, most) in measures.items():
        with_store, without = (list(map(measure, side)) for side in turns.values())
        setting = f"{model.name}, nothing goes wrong: {what}"
        yield Row(
            setting,
            spread(with_store, 1),
            f"no store: {spread(without, 1)}",
            ratios(with_store, without),
            at_most=most,
        )


def store(rig: Rig, name: str) -> Iterator[Row]:
    model = model_named(rig, name)
    source = random.Random(0)
    history = loads.tokens(model, DEPTH, source)
    pipeline = Pipeline(rig, model)
    ours, plain = pipeline.start(), Pipeline(rig, model).start("--kv-disk", "0")
    storing_s, cold_s = (loads.complete(server_of(cluster), history, 1)[0] for cluster in (ours, plain))
    setting = f"{name}, nothing goes wrong: the cold prompt's time, s"
    yield Row(setting, f"{storing_s:.1f}", f"no store: {cold_s:.1f}", [storing_s / cold_s], at_most=1.03)
    yield from cost_rows(rig, model, history, ours, plain)
    wait_stored(ours, ["first"], DEPTH)

    between_turns: dict[str, Callable[[], object]] = {
        "an eviction": partial(evict_everything, ours),
        "kill -9 of all": pipeline.restart_cold,
    }
    for event, cause in between_turns.items():
        prompt = history + loads.tokens(model, NEW_TOKENS, source)
        cause()
        before = restored_tokens(ours)
        turn = Turn(ours, prompt, 16).finished()
        turn.check_against(Turn(plain, prompt, 16))
        if restored_tokens(ours) == before:
            raise RuntimeError(f"after {event} nothing came from the store")
        first_s = turn.arrivals_s[0] - turn.start_s
        yield Row(
            f"{name}, the first token after {event}",
            f"{first_s:.2f} s",
            f"cold: {cold_s:.1f} s",
            [cold_s / first_s],
            40,
        )

    during_a_reply: dict[str, tuple[Callable[[], object], float]] = {
        "a drain": (partial(pipeline.lose_second, signal.SIGTERM), 1.0),
        "a new split, onto an empty disk": (pipeline.regain_second, 1.0),
        "a kill that takes the disk": (
            partial(pipeline.lose_second, signal.SIGKILL),
            round(3 + 0.05 * cold_s, 1),
        ),
    }
    for event, (cause, most_s) in during_a_reply.items():
        prompt = history + loads.tokens(model, NEW_TOKENS, source)
        turn = Turn(ours, prompt, LONG_REPLY_TOKENS[name])
        wait_until(lambda turn=turn: len(turn.arrivals_s) > 80, "the reply to get going")  # type: ignore[misc]
        since_s, computed, resumed = (
            time.monotonic(),
            counter(ours, "computed_tokens"),
            counter(ours, "resumed"),
        )
        cause()
        turn.finished().check_against(Turn(plain, prompt, LONG_REPLY_TOKENS[name]))
        if counter(ours, "resumed") == resumed:
            raise RuntimeError(f"the reply ended before {event} reached it")
        again = counter(ours, "computed_tokens") - computed
        yield Row(f"{name}, {event}: the pause, s", "", "", [turn.longest_pause_s(since_s)], at_most=most_s)
        yield Row(f"{name}, {event}: tokens computed again", "", "", [again], at_most=1024, floor_margin=0)


def write_conversations(path: Path) -> None:
    """The first of the recorded conversations that stay within 131,072 tokens, whole."""
    turns: dict[str, list[dict[str, str]]] = defaultdict(list)
    with RECORDED.open(newline="") as file:
        for row in csv.DictReader(file):
            turns[row["conversation"]].append(row)
    fitting = [
        rows
        for rows in turns.values()
        if all(
            int(row["prompt_tokens"]) + int(row["output_tokens"]) <= SCALE * REPLAY_CONTEXT for row in rows
        )
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(fitting[0][0]))
        writer.writeheader()
        writer.writerows(row for rows in fitting[:REPLAYED_CONVERSATIONS] for row in rows)


def memory_for(pipeline: Pipeline, profiles: Path, tokens: int) -> str:
    """The least --memory with which `plan` gives both workers room for this many tokens."""
    layout, machines = pipeline.cluster.plan(pipeline.layout), pipeline.cluster.folder / "machines.toml"
    flags = {"model": pipeline.model.path, "from": layout, "profiles": profiles, "context": pipeline.context}
    command = [
        str(MILLRACE),
        "plan",
        str(machines),
        "--json",
        *(f"--{key}={value}" for key, value in flags.items()),
    ]

    def has_room(megabytes: int) -> bool:
        tables = [
            f'[[machines]]\nname = "{name}"\ndevice = "{name}"\nmemory = "{megabytes}MB"\n' for name in PAIR
        ]
        machines.write_text("".join(tables))
        done = subprocess.run(command, capture_output=True, check=False)
        return done.returncode == 0 and all(
            node["kv_tokens"] >= tokens for node in json.loads(done.stdout)["nodes"]
        )

    return f"{bisect.bisect_left(range(4096), True, key=has_room)}MB"


def replay(rig: Rig, name: str) -> Iterator[Row]:
    if not RECORDED.exists():
        print(f"{name}-replay is skipped, since {RECORDED} is absent")
        return
    model = model_named(rig, name)
    conversations = rig.folder() / "conversations.csv"
    write_conversations(conversations)
    load = {"conversations": conversations, "scale": SCALE, "max-pause": "1s"}
    profiles = profile(rig, model.path, {name: rig.pin(index) for index, name in enumerate(PAIR)})
    pipeline = Pipeline(rig, model, REPLAY_CONTEXT)
    cluster = pipeline.start("--memory", memory_for(pipeline, profiles, 2 * REPLAY_CONTEXT))
    network = f'{{ bandwidth = "{LINK_BYTES_PER_S / 1e6}MB/s", latency = "{ROUND_TRIP_S / 2}s" }}'
    predicted = simulate_load(cluster, profiles, network, load | {"context": REPLAY_CONTEXT})

    flags = [f"--{key}={value}" for key, value in (load | {"url": cluster.url, "timeout": "20min"}).items()]
    real = json.loads(subprocess.check_output([str(MILLRACE), "bench", "--json", *flags]))
    if real["requests_failed"]:
        raise RuntimeError(f"some turns failed: {real}")
    computed, room = (
        counter(cluster, "computed_tokens"),
        16 * min(n["kv_blocks"] for n in cluster.nodes().values()),
    )
    setting = f"{name}, {real['requests_completed']} turns of {REPLAYED_CONVERSATIONS} conversations"
    perfect = real["new_tokens"]
    note = f"memory for {room} tokens; {restored_tokens(cluster)} were restored"
    yield Row(
        f"{setting}: tokens computed",
        str(computed),
        f"a perfect cache: {perfect}",
        [computed / perfect],
        at_most=1.05,
        note=note,
        floor_margin=0,
    )
    said_s, seen_s = predicted["duration_s"], real["duration_s"]
    yield Row(
        f"{setting}: the time, s",
        f"simulated: {said_s:.0f}",
        f"real: {seen_s:.0f}",
        [said_s / seen_s],
        0.9,
        1.1,
    )
