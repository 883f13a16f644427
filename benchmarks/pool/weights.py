"""A split GGUF of 12 GB on a hub on loopback, and three workers that each fetch their own third."""

import hashlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.api.common import conclude
from benchmarks.serving.rig import BUILD, TOOLS
from tests.mock_hub import MockHub
from tests.serving.cluster import Cluster, wait_until

THIRDS = {"a": (0, 8), "b": (8, 16), "c": (16, 24)}


def files_in(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def forget(paths: list[Path]) -> None:
    """Takes the files out of the page cache, as a reboot does."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading_s(cluster: Cluster) -> float:
    """Three processes read the three caches from disk at once, each into memory that it keeps."""
    read = "import sys; kept = [open(name, 'rb').read() for name in sys.argv[1:]]; print(flush=True)"
    caches = [files_in(cluster.home(name)) for name in THIRDS]
    forget(sum(caches, []))
    began = time.monotonic()
    readers = [
        subprocess.Popen([sys.executable, "-c", read, *paths], stdout=subprocess.PIPE) for paths in caches
    ]
    for reader in readers:
        assert reader.stdout is not None
        reader.stdout.readline()
    seconds = time.monotonic() - began
    for reader in readers:
        reader.communicate()
    return seconds


def start(cluster: Cluster) -> None:
    cluster.serve("acme/tiny", "--plan", cluster.plan(THIRDS), "--context", 1024)
    for name in THIRDS:
        cluster.worker(name, "--memory", "5500MB")


def reply(cluster: Cluster) -> str:
    wait_until(cluster.healthy, "the workers to load", 900)
    with cluster.open("/v1/completions", cluster.request("", 4) | {"prompt": [5, 6, 7]}) as response:
        return str(json.load(response)["choices"][0]["text"])


def main() -> None:
    hub = MockHub()
    with tempfile.TemporaryDirectory(dir=BUILD) as name, Cluster(Path(name)) as cluster:
        folder = Path(name)
        subprocess.run([TOOLS / "random_model", "gpt-oss-20b", folder / "whole"], check=True)
        split = [
            BUILD / "llama" / "bin" / "llama-gguf-split",
            "--split-max-size",
            "4G",
            folder / "whole",
            folder / "big",
        ]
        subprocess.run(list(map(str, split)), check=True, capture_output=True)
        (folder / "whole").unlink()
        for path in folder.glob("*.gguf"):
            with path.open("rb") as file:
                hub.files[path.name] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            hub.hashes[path.name] = hashlib.sha256(hub.files[path.name]).hexdigest()
        size = sum(map(len, hub.files.values()))
        cluster.variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(folder / "hf"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "*",
        }

        start(cluster)
        wait_until(
            lambda: (cluster.nodes().get("b", {}).get("transfer") or {}).get("done_bytes", 0) > 1e9,
            "a transfer",
            300,
        )
        cluster.workers["b"].kill()
        cluster.worker("b", "--memory", "5500MB")
        text = reply(cluster)
        peak, sent = cluster.coordinator.memory_bytes("VmHWM"), sum(hub.served.values())
        stored = sum(path.stat().st_size for path in files_in(cluster.home("coordinator"), folder / "hf"))

        reads, restarts = [], []
        for _ in range(3):
            for process in cluster.processes:
                process.kill()
            reads.append(reading_s(cluster))
            forget(files_in(*map(cluster.home, THIRDS)))
            began = time.monotonic()
            start(cluster)
            wait_until(cluster.healthy, "the restart", 900)
            restarts.append(time.monotonic() - began)
        is_same = reply(cluster) == text
        resent = sum(hub.served.values()) - sent
    hub.close()
    figures = {
        "The model, GB": size / 1e9,
        "Stored by the coordinator, MB": stored / 1e6,
        "The coordinator's peak memory, MB": peak / 1e6,
        "Sent by the hub, % of the model": 100 * sent / size,
        "Reading the weights, median s": statistics.median(reads),
        "Restarting everything, median s": statistics.median(restarts),
    }
    checks = {
        "The coordinator stores under 100 MB and peaks under 300 MB": stored < 100e6 and peak < 300e6,
        "The hub sends at most 1.05 times the model, though a worker is killed": sent <= 1.05 * size,
        "A restart fetches nothing and gives the same reply": resent == 0 and is_same,
        "A restart takes at most 1.5 times the reading": statistics.median(restarts)
        <= 1.5 * statistics.median(reads),
    }
    conclude(figures, checks)


if __name__ == "__main__":
    main()
