"""Millrace against llama.cpp."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.serving.results import Row, compare, cpu_note, rates
from benchmarks.serving.rig import Rig, Server
from benchmarks.serving.servers import llama_cpp, llama_cpp_rpc, one_worker, server_of, two_workers

PASSAGE = (
    "A mill race is the channel that carries water from a river to a wheel. The miller raises a gate at "
    "its head, and the current runs between stone walls until it falls on the paddles. Below the wheel a "
    "second channel, the tail race, returns the water to the stream. In a dry summer the pond behind the "
    "weir had to fill all night before the stones could turn for a few hours in the morning, and farmers "
    "waited in the yard with their carts, trading news while the grain was ground.\n\n"
)


def race(rig: Rig, setting: str, ours: Server, name: str, peer: Server, streams: int, target: float) -> Row:
    runs = rig.interleave({"ours": partial(ours.load, streams), "peer": partial(peer.load, streams)})
    return compare(setting, rates(runs["ours"]), name, rates(runs["peer"]), target, cpu_note(runs["ours"]))


def single(rig: Rig) -> Iterator[Row]:
    ours = server_of(one_worker(rig, rig.gguf, len(rig.cores)))
    yield race(rig, "One worker, 1 stream", ours, "llama.cpp", llama_cpp(rig, 1), 1, 1.0)
    yield race(rig, "One worker, 16 streams", ours, "llama.cpp", llama_cpp(rig, 16), 16, 1.0)


def rpc(rig: Rig) -> Iterator[Row]:
    ours = server_of(two_workers(rig, rig.gguf))
    # On loopback llama.cpp is faster with the head kept in its server; over a slow link it is slower.
    peer = llama_cpp_rpc(rig, 32, "--override-tensor", "token_embd=CPU,output=CPU")
    yield race(rig, "Two workers, 32 streams", ours, "llama.cpp RPC", peer, 32, 1.7)


def slow_link(rig: Rig) -> Iterator[Row]:
    ours = server_of(two_workers(rig, rig.gguf, slow_link=True))
    peer = llama_cpp_rpc(rig, 32, slow_link=True)
    yield race(rig, "Two workers, 32 streams, 20 ms", ours, "llama.cpp RPC", peer, 32, 1.8)


def copying_rate(server: Server) -> float:
    """Tokens/s of a reply that must repeat its prompt."""
    tokens = 80
    opening = " ".join(PASSAGE.split()[:6])
    start_s = time.monotonic()
    reply = "".join(text for _, text in server.stream(2 * PASSAGE + opening, tokens))
    rate = tokens / (time.monotonic() - start_s)
    if not PASSAGE.startswith(opening + reply):
        raise RuntimeError(f"{server.url} did not repeat its prompt: {reply!r}")
    return rate


def one_stream(rig: Rig) -> Iterator[Row]:
    plain = server_of(two_workers(rig, rig.gguf, slow_link=True))
    peer = llama_cpp_rpc(rig, 1, slow_link=True)
    runs = rig.interleave({"ours": partial(plain.load, 1, 1), "peer": partial(peer.load, 1, 1)})
    yield compare("One stream, 20 ms", rates(runs["ours"]), "llama.cpp RPC", rates(runs["peer"]), 1.0)

    servers = {
        "ours": server_of(two_workers(rig, rig.gguf, ["--context", 512], slow_link=True)),
        "llama.cpp RPC": peer,
        "llama.cpp RPC with n-gram lookup": llama_cpp_rpc(
            rig, 1, "--spec-type", "ngram-simple", slow_link=True
        ),
    }
    copies = rig.interleave({name: partial(copying_rate, server) for name, server in servers.items()})
    for name, target in zip(list(servers)[1:], (1.8, None), strict=True):
        yield compare("One stream, 20 ms, reply repeats prompt", copies["ours"], name, copies[name], target)
