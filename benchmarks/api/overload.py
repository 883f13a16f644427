"""Ten times the requests that the cluster can serve, on top of 1,000 open streams of which 100 never read.

python -m benchmarks.api.overload [--seconds 20]
"""

import argparse
import http.client
import json
import resource
import socket
import statistics
import subprocess
import time
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from benchmarks.api.common import conclude, two_stages
from tests.serving.cluster import MILLRACE, Cluster, wait_until

STREAMS = 1000
DEAF_STREAMS = 100
TOKENS = 16


def start_bench(cluster: Cluster, *flags: object) -> "subprocess.Popen[bytes]":
    command = [
        MILLRACE,
        "bench",
        "--url",
        cluster.url,
        "--prompt-tokens",
        TOKENS,
        "--output-tokens",
        TOKENS,
        "--json",
        *flags,
    ]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def result(bench: "subprocess.Popen[bytes]") -> dict[str, Any]:
    return dict(json.loads(bench.communicate(timeout=300)[0]))


def deaf_client(cluster: Cluster) -> socket.socket:
    """Asks for a long reply with large chunks, and never reads it."""
    body = json.dumps(cluster.request("Once", 64) | {"stream": True, "ignore_eos": True, "logprobs": 20})
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", urlsplit(cluster.url).port))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def health_seconds(cluster: Cluster) -> float:
    """On a new connection, as a load balancer asks."""
    start = time.perf_counter()
    connection = http.client.HTTPConnection(urlsplit(cluster.url).netloc, timeout=10)
    connection.request("GET", "/health")
    status = connection.getresponse().status
    connection.close()
    if status != 200:
        raise RuntimeError(f"/health answered {status}")
    return time.perf_counter() - start


def is_empty(cluster: Cluster) -> bool:
    requests = cluster.describe()["requests"]
    return bool(requests["running"] + requests["waiting"] == 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long the overload lasts")
    seconds = parser.parse_args().seconds
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16384), most_files))

    with two_stages("distilbert/distilgpt2") as cluster, ExitStack() as cleanup:
        calm = result(start_bench(cluster, "--concurrency", 64, "--requests", 256))
        capacity = calm["requests_completed"] / calm["duration_s"]
        calm_bytes = cluster.coordinator.memory_bytes()

        for _ in range(DEAF_STREAMS):
            cleanup.enter_context(deaf_client(cluster))
        readers = STREAMS - DEAF_STREAMS
        benches = [
            start_bench(cluster, "--concurrency", readers, "--requests", readers),
            start_bench(cluster, "--rate", 10 * capacity, "--requests", round(10 * capacity * seconds)),
        ]
        for bench in benches:
            cleanup.callback(bench.kill)
        health_s, memory, streams = [], [], []
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            health_s.append(health_seconds(cluster))
            memory.append(cluster.coordinator.memory_bytes())
            requests = cluster.describe()["requests"]
            streams.append(requests["running"] + requests["waiting"])
            time.sleep(0.02)
        loads = [result(bench) for bench in benches]
        cleanup.close()
        wait_until(lambda: is_empty(cluster), "the queue to empty")
        afterwards = result(start_bench(cluster, "--requests", 4))

    failures = [(message, count) for load in loads for message, count in load["failures"].items()]
    shed = sum(count for message, count in failures if "answered 429" in message)
    broken = sum(count for _, count in failures) - shed
    middle_bytes = max(memory[: len(memory) // 2])
    figures = {
        "Capacity, requests/s": capacity,
        "Open streams, median": statistics.median(streams),
        "Requests served": sum(load["requests_completed"] for load in loads),
        "Requests shed with 429": shed,
        "Requests that failed otherwise": broken,
        "/health, probes": len(health_s),
        "/health, median ms": 1000 * statistics.median(health_s),
        "/health, worst ms": 1000 * max(health_s),
        "Coordinator's memory before, MB": calm_bytes / 1e6,
        "Coordinator's memory half way, MB": middle_bytes / 1e6,
        "Coordinator's memory at its peak, MB": max(memory) / 1e6,
    }
    checks = {
        "1,000 streams were open": statistics.median(streams) >= STREAMS,
        "Every request was served whole or shed with 429": shed > 0 and broken == 0,
        "/health always answered within 100 ms": max(health_s) < 0.1,
        "Memory grew under 10% in the second half": max(memory) < 1.1 * middle_bytes,
        "It serves afterwards": afterwards["requests_failed"] == 0,
    }
    conclude(figures, checks)


if __name__ == "__main__":
    main()
