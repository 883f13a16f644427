"""Two one-core workers serve a real model at 30% load, with PageRank in their idle time and without.

Each round sends one random arrival pattern twice, once in each condition, with fresh prompts.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.harvest.host import BUILT_EXAMPLES, Host, check_targets, print_table
from benchmarks.harvest.measures import cpu_seconds, descendants
from tests.serving.cluster import Cluster, import_model

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", {"first": (0, 18), "second": (18, 30)}
SIDE_TASK = [BUILT_EXAMPLES / "pagerank", "random:20000", 200_000_000]
PROMPT_TOKENS, OUTPUT_TOKENS = 16, 48
LOAD = 0.3
SATURATING_STREAMS = 32

prompts = random.Random(1)


async def stream(cluster: Cluster, delay_s: float) -> list[float]:
    """The gaps between one reply's tokens."""
    await asyncio.sleep(delay_s)
    request = cluster.request("", OUTPUT_TOKENS) | {"stream": True, "ignore_eos": True}
    body = json.dumps(request | {"prompt": prompts.sample(range(1000, 20_000), PROMPT_TOKENS)})
    address = urlsplit(cluster.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(f"a request was refused: {status!r}")
    times = []
    while not (line := await reader.readline()).startswith(b"data: [DONE]"):
        if not line or line.startswith(b'data: {"error"'):
            raise RuntimeError(f"a reply broke off: {line!r}")
        if line.startswith(b"data:") and b'"finish_reason":null' in line:
            times.append(time.perf_counter())
    writer.close()
    return [later - earlier for earlier, later in zip(times, times[1:], strict=False)]


def send(cluster: Cluster, arrivals_s: list[float], least_s: float = 0) -> tuple[list[float], float]:
    """Every token gap, and how long the requests took."""

    async def all_streams() -> list[float]:
        rest = asyncio.create_task(asyncio.sleep(least_s))
        replies = await asyncio.gather(*(stream(cluster, delay_s) for delay_s in arrivals_s))
        await rest
        return [gap for reply in replies for gap in reply]

    start_s = time.perf_counter()
    return asyncio.run(asyncio.wait_for(all_streams(), 300)), time.perf_counter() - start_s


@dataclass
class Totals:
    rounds: list[list[float]] = field(default_factory=list)
    seconds: float = 0
    idle_s: float = 0
    side_s: float = 0

    def gap(self, percentile: int, rounds: list[int] | None = None) -> float:
        gaps = sorted(gap for at in rounds or range(len(self.rounds)) for gap in self.rounds[at])
        return gaps[len(gaps) * percentile // 100]


def run_block(
    cluster: Cluster,
    hosts: list[Host],
    arrivals_s: list[float],
    seconds: float,
    harvest: bool,
    totals: Totals,
) -> None:
    def idle_s() -> float:
        return float(sum(stage["bubble_s"] for host in hosts for stage in host.json("report")["stages"]))

    tasks = [(host, host.submit(*SIDE_TASK)) for host in hosts if harvest]
    for host, number in tasks:
        host.await_task(number, lambda task: task["steps"] > 2)
    side = [process for host in hosts for process in descendants(host.manager.pid)]
    before = time.perf_counter(), idle_s(), cpu_seconds(side)
    for host in hosts:
        host.manager.send_signal(signal.SIGCONT if harvest else signal.SIGSTOP)
    totals.rounds.append(send(cluster, arrivals_s, seconds)[0])
    for host in hosts:
        host.manager.send_signal(signal.SIGCONT)
    totals.side_s += cpu_seconds(side) - before[2]
    totals.idle_s += idle_s() - before[1]
    totals.seconds += time.perf_counter() - before[0]
    for host, number in tasks:
        host.output("cancel", number)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=2, help="of arrivals, in each block")
    parser.add_argument(
        "--load-of",
        choices=["batched", "single"],
        default="batched",
        help=f"30%% of the request rate of {SATURATING_STREAMS} streams, or of one stream at a time",
    )
    options = parser.parse_args()
    model = import_model(MODEL, "q8_0")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(folder))
        cluster.serve(model, "--plan", cluster.plan(LAYERS), "--wait-for", len(LAYERS))
        hosts = []
        for name, core in zip(LAYERS, sorted(os.sched_getaffinity(0)), strict=False):
            hosts.append(stack.enter_context(Host(MILLRACE_HOME=str(cluster.home(name)))))
            cluster.worker(name, "--harvest", prefix=["taskset", "-c", str(core)])
        cluster.wait_healthy()
        streams = SATURATING_STREAMS if options.load_of == "batched" else 1
        rate = LOAD * streams / min(send(cluster, [0] * streams)[1] for _ in range(2))
        totals = {False: Totals(), True: Totals()}
        draws = random.Random(2)
        for number in range(options.rounds):
            arrivals_s = [draws.uniform(0, options.seconds) for _ in range(round(rate * options.seconds))]
            for harvest in (number % 2 == 0, number % 2 == 1):
                run_block(cluster, hosts, arrivals_s, options.seconds, harvest, totals[harvest])

    alone, harvested = totals[False], totals[True]
    print_table(
        f"{rate:.2f} requests/s of {PROMPT_TOKENS} + {OUTPUT_TOKENS} tokens, {options.rounds} rounds",
        ["Condition", "Gaps", "Idle %", "Idle time filled %", "Token gap p50, ms", "p99, ms"],
        (
            [
                name,
                sum(map(len, one.rounds)),
                f"{100 * one.idle_s / one.seconds / len(LAYERS):.1f}",
                f"{100 * one.side_s / one.idle_s:.1f}",
                *(f"{1e3 * one.gap(percentile):.2f}" for percentile in (50, 99)),
            ]
            for name, one in (("No side task", alone), ("Harvested", harvested))
        ),
    )
    pairs = [(alone.gap(99, [at]), harvested.gap(99, [at])) for at in range(options.rounds)]
    print(
        "\nEach round's p99, ms, without and with:",
        *(f"{1e3 * one:.1f}/{1e3 * other:.1f}" for one, other in pairs),
    )
    print(f"The median round's rose by {statistics.median(other / one for one, other in pairs) - 1:.1%}.")
    resampled = [draws.choices(range(options.rounds), k=options.rounds) for _ in range(400)]
    low, *_, high = statistics.quantiles(
        (harvested.gap(99, one) / alone.gap(99, one) - 1 for one in resampled), n=40
    )
    rise = harvested.gap(99) / alone.gap(99) - 1
    return check_targets(
        {
            "side tasks fill 70% of idle time": harvested.side_s >= 0.7 * harvested.idle_s,
            f"p99 token gap rises at most 5%: {rise:.1%} (95% interval {low:.1%} to {high:.1%})": rise
            <= 0.05,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
