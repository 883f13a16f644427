"""Starts a hundred timed workers at once, and counts the time and the bytes until they serve. Needs root."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.scripted_model import write_model
from tests.serving.cluster import Cluster, wait_until

WORKERS = 100
MOST_SECONDS = 30
MOST_BYTES = 1e9
QUIET_BYTES_PER_S = 1e6  # Heartbeats stay far below this, and one probe is above it.


def loopback_bytes() -> int:
    [device] = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "lo"]))
    return int(device["stats64"]["tx"]["bytes"])


def bytes_once_quiet() -> int:
    """Links are measured again after the cluster has begun to serve, and that counts too."""
    for _ in range(60):
        before = loopback_bytes()
        time.sleep(3)
        if loopback_bytes() - before < 3 * QUIET_BYTES_PER_S:
            break
    return loopback_bytes()


def main() -> int:
    # In a network namespace of its own, nothing else uses the loopback device.
    if "MILLRACE_IN_NAMESPACE" not in os.environ:
        command = ["unshare", "--net", sys.executable, "-m", "benchmarks.reliability.crowd"]
        return subprocess.call(command, env=os.environ | {"MILLRACE_IN_NAMESPACE": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
        folder = Path(name)
        write_model(folder / "model.gguf")
        for curve in ("prompt", "decode"):
            (folder / f"{curve}_bs2time.csv").write_text("0,0\n1,20\n2048,2000\n")
        cluster.serve(folder / "model.gguf", "--wait-for", WORKERS, "--context", 4096)
        start_s = time.monotonic()
        for number in range(WORKERS):
            cluster.worker(f"w{number}", "--timed", folder, "--memory", "1GB")
        wait_until(cluster.healthy, "the cluster to serve", 300)
        cluster.complete("a", 2)
        seconds = time.monotonic() - start_s
        sent_bytes = bytes_once_quiet()
        serving = len(cluster.layout())
    print(f"{serving} of {WORKERS} workers were serving after {seconds:.1f} s.")
    print(f"All their traffic, probes included, came to {sent_bytes / 1e6:.0f} MB.")
    return 0 if serving == WORKERS and seconds < MOST_SECONDS and sent_bytes < MOST_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
