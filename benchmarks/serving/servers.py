"""Starts Millrace and llama.cpp, alone or split over two one-core workers."""

import json
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.serving.rig import DIRECT, LINK_BYTES_PER_S, ROUND_TRIP_S, Link, Rig, Server
from tests.serving.cluster import MILLRACE, Cluster, Process, free_port, wait_until

# Random prompts make a small model repeat itself, which would flatter speculation.
# They share no prefix either, so neither side keeps a cache of them.
PLAIN = ("--context", "512", "--no-speculation", "--no-prefix-cache")
PAIR = ("first", "second")


def layers_of(gguf: Path) -> int:
    return int(json.loads(subprocess.check_output([MILLRACE, "import", gguf, "--json"]))["layers"])


def new_cluster(rig: Rig) -> Cluster:
    return rig.stack.enter_context(Cluster(rig.folder(), rig.millrace))


def server_of(cluster: Cluster) -> Server:
    cluster.wait_healthy()
    return Server(cluster.url, cluster.model, cluster.coordinator)


def one_worker(
    rig: Rig, gguf: Path, threads: int, prefix: Sequence[str] = (), flags: Sequence[object] = PLAIN
) -> Cluster:
    cluster = new_cluster(rig)
    cluster.serve(gguf, *flags)
    cluster.worker("only", "--threads", threads, "--device", "cpu", "--model", gguf, prefix=prefix)
    cluster.wait_healthy()
    return cluster


def join(
    rig: Rig,
    cluster: Cluster,
    name: str,
    link: tuple[float, float] | None,
    flags: Sequence[object] = (),
    wrapper: Sequence[str] = (),
) -> Process:
    """Starts one of PAIR on a core of its own. `link` is a round trip and a bandwidth."""
    own = [*flags, "--device", "cpu", "--model", cluster.model]
    if link:
        port = free_port()
        joined, peers = (Link(rig.stack, end) for end in (int(cluster.address.rsplit(":", 1)[1]), port))
        own += ["--join", joined.slow_down(*link).address]
        own += ["--listen", f"127.0.0.1:{port}", "--advertise", peers.slow_down(*link).address]
    return cluster.worker(name, *own, prefix=[*rig.pin(PAIR.index(name)), *wrapper])


def pair(
    rig: Rig,
    gguf: Path,
    flags: Sequence[object],
    link: tuple[float, float] | None = None,
    second: Sequence[str] = (),
    worker_flags: Sequence[object] = (),
) -> Cluster:
    """Two one-core workers. `second` wraps the second."""
    cluster = new_cluster(rig)
    cluster.serve(gguf, "--wait-for", 2, *flags)
    for name, wrapper in zip(PAIR, ((), second), strict=True):
        join(rig, cluster, name, link, worker_flags, wrapper)
    cluster.wait_healthy()
    return cluster


def two_workers(
    rig: Rig, gguf: Path, flags: Sequence[object] = PLAIN, slow_link: bool = False, second: Sequence[str] = ()
) -> Cluster:
    """A pipeline, planned for throughput: neither may hold the whole model."""
    cluster = pair(
        rig,
        gguf,
        [*flags, "--objective", "throughput"],
        (ROUND_TRIP_S, LINK_BYTES_PER_S) if slow_link else None,
        second,
        ["--max-layers", layers_of(gguf) - 1],
    )
    wait_until(lambda: len(cluster.layout()) == 2, "both workers to serve")
    cluster.wait_for_drafter()
    return cluster


def llama_cpp(rig: Rig, streams: int, *flags: object, gguf: Path | None = None) -> Server:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = ["--host", "127.0.0.1", "--port", port, "--threads", len(rig.cores), "--parallel", streams]
    settings += ["--ctx-size", 512 * streams, "--cache-ram", 0, "--offline", "--log-verbosity", 1]
    process = rig.start(rig.llama_cpp / "llama-server", "--model", gguf or rig.gguf, *settings, *flags)

    def healthy() -> bool:
        if process.popen.poll() is not None:
            raise RuntimeError(process.log)
        try:
            return bool(DIRECT.open(url + "/health").status == 200)
        except OSError:
            return False

    wait_until(healthy, "llama-server")
    return Server(url, "model", process)


def llama_cpp_rpc(
    rig: Rig, streams: int, *flags: object, slow_link: bool = False, gguf: Path | None = None
) -> Server:
    """The layers go to two one-thread RPC servers."""
    program = next(
        path for name in ("ggml-rpc-server", "rpc-server") if (path := rig.llama_cpp / name).exists()
    )
    ports = [free_port(), free_port()]
    for index, port in enumerate(ports):
        rig.start(*rig.pin(index), program, "--host", "127.0.0.1", "--port", port, "--threads", 1)

        def listening(port: int = port) -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listening, "the RPC server")
    links = [Link(rig.stack, port) for port in ports if slow_link]
    addresses = [link.address for link in links] or [f"127.0.0.1:{port}" for port in ports]
    server = llama_cpp(
        rig, streams, "--rpc", ",".join(addresses), "--gpu-layers", 999, "--fit", "off", *flags, gguf=gguf
    )
    for link in links:
        link.slow_down()
    return server
