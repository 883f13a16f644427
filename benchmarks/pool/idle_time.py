"""What a batch gets and costs at 30% interactive load, and what one key's flood costs another key.

python -m benchmarks.pool.idle_time [--model FILE] [--requests 40] [--rounds 3]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.api.common import CHAT_MODEL, conclude
from benchmarks.pool.batches import client_of, submit
from tests.serving.cluster import MILLRACE, Cluster, import_model, wait_until

PROMPT, OUTPUT = 64, 32
LOAD = 0.3


def start_bench(cluster: Cluster, key: str, *flags: object) -> "subprocess.Popen[bytes]":
    command = [
        MILLRACE,
        "bench",
        "--url",
        cluster.url,
        "--api-key",
        key,
        "--prompt-tokens",
        PROMPT,
        "--output-tokens",
        OUTPUT,
        "--json",
        *flags,
    ]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def bench(cluster: Cluster, *flags: object) -> dict[str, Any]:
    return dict(json.loads(start_bench(cluster, "key-of-chat", *flags).communicate(timeout=900)[0]))


def state(cluster: Cluster) -> Any:
    return client_of(cluster, "key-of-chat").get(cluster.url + "/cluster", cast_to=object)


def processed(cluster: Cluster) -> int:
    return int(state(cluster)["nodes"][0]["tokens_processed"])


def one_round(cluster: Cluster, requests: int, seed: int) -> dict[str, float]:
    full = bench(cluster, "--concurrency", 32, "--requests", 64)
    capacity = full["requests_completed"] / full["duration_s"]
    load = ["--rate", LOAD * capacity, "--requests", requests, "--seed", seed]
    alone = bench(cluster, *load)

    client = client_of(cluster, "key-of-bulk")
    batch = submit(client, 20 * requests, PROMPT, OUTPUT)
    time.sleep(2)
    before = processed(cluster)
    beside = bench(cluster, *load)
    all_requests = (processed(cluster) - before) / (PROMPT + OUTPUT - 1)
    client.batches.cancel(batch)

    usual = bench(cluster, "--requests", 8)
    flood = start_bench(cluster, "key-of-bulk", "--concurrency", 200, "--requests", 100_000)
    time.sleep(3)
    flooded = bench(cluster, "--requests", 8)
    flood.kill()
    flood.wait()
    wait_until(lambda: state(cluster)["requests"]["running"] == 0, "the flood to end")
    return {
        "Capacity, requests/s": capacity,
        "left": (all_requests - requests) / (capacity * beside["duration_s"] - requests),
        "gap": beside["token_gap_s"]["p99"] / alone["token_gap_s"]["p99"],
        "first": beside["ttft_s"]["p99"] / alone["ttft_s"]["p99"],
        "median first": beside["ttft_s"]["p50"] / alone["ttft_s"]["p50"],
        "median gap": beside["token_gap_s"]["p50"] / alone["token_gap_s"]["p50"],
        "flood": flooded["ttft_s"]["p50"] / usual["ttft_s"]["p50"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help=f"a GGUF file (default: {CHAT_MODEL} in Q8_0)")
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    model = flags.model or import_model(CHAT_MODEL, "q8_0")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        keys = Path(folder, "keys")
        keys.write_text("chat key-of-chat\nbulk key-of-bulk\n")
        cluster.serve(
            model,
            "--api-keys",
            keys,
            "--wait-for",
            2,
            "--tensor-parallel",
            "off",
            "--no-prefix-cache",
            "--no-speculation",
            "--context",
            1024,
        )
        for core in range(2):
            cluster.worker(
                str(core),
                "--model",
                model,
                "--max-layers",
                state(cluster)["layers"] - 1,
                prefix=["taskset", "-c", str(core)],
            )
        cluster.wait_healthy()
        rounds = [one_round(cluster, flags.requests, seed) for seed in range(flags.rounds)]
    median = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    names = {
        "left": "The batch's share of the throughput that is left",
        "gap": "p99 token gap with the batch, over without",
        "first": "p99 first token with the batch, over without",
        "median gap": "Median token gap with the batch, over without",
        "median first": "Median first token with the batch, over without",
        "flood": "Median first token under a flood of 200, over usual",
    }
    figures = {
        names.get(name, name): f"{value:.2f} {[round(one[name], 2) for one in rounds]}"
        for name, value in median.items()
    }
    checks = {
        "The batch gets 80% of what is left": median["left"] >= 0.8,
        "The p99 token gap rises at most 15%": median["gap"] <= 1.15,
        "The p99 first token rises at most 15%": median["first"] <= 1.15,
        "A flood less than doubles the first token": median["flood"] < 2,
    }
    conclude(figures, checks)


if __name__ == "__main__":
    main()
