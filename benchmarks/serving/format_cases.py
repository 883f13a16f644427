"""Millrace against llama.cpp at its best, on the shapes and formats that people run."""

import json
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.serving import loads
from benchmarks.serving import tuned_peer as peer
from benchmarks.serving.models import Model, Work, model_named
from benchmarks.serving.prediction_cases import LOOPBACK, profile, simulate
from benchmarks.serving.results import Row, compare, ratios, spread
from benchmarks.serving.rig import BUILD, CLOSE_CALL, TOOLS, Rig, Server
from benchmarks.serving.servers import llama_cpp, llama_cpp_rpc, one_worker, server_of, two_workers

STREAMS = 16
DEEP_CONTEXT = loads.DEPTH + 2 * loads.PROMPT_TOKENS
SHALLOW = ("--context", "1024", "--no-speculation", "--no-prefix-cache")
Rate = Callable[[Server], float]


def limits(rig: Rig) -> Work:
    """What the cores can do in a second."""
    return Work(**json.loads(subprocess.check_output([TOOLS / "limits", str(len(rig.cores))])))


def against_limit(
    row: Row, rates: Sequence[float], tokens: int, work: Work, most: Work, flags: peer.Flags
) -> Row:
    memory_s = work.bytes_read / most.bytes_read
    arithmetic_s = work.byte_products / most.byte_products + work.float_products / most.float_products
    share = statistics.median(rates) / tokens * max(memory_s, arithmetic_s)
    limit = "bandwidth" if memory_s > arithmetic_s else "multiply"
    return replace(row, note=f"{share:.0%} of the {limit} limit; peer: {' '.join(flags) or 'defaults'}")


def start_peer(model: Model, streams: int, rig: Rig, flags: peer.Flags) -> Server:
    return llama_cpp(rig, streams, "--ctx-size", max(1024, 256 * streams), *flags, gguf=model.path)


def race(
    rig: Rig, ours: Server, start: Callable[[Rig], Server], rate: Rate, times: int = 1
) -> tuple[list[float], list[float]]:
    with ExitStack() as stack:
        theirs = start(replace(rig, stack=stack))
        sides = {"ours": partial(rate, ours), "peer": partial(rate, theirs)}
        for server in (ours, theirs):
            loads.complete(server, [300, 301], 2)
        runs = rig.interleave(sides, times)
    return runs["ours"], runs["peer"]


def shallow_flags(rig: Rig, model: Model, row: str) -> peer.Flags:
    streams, rate, more = shallow_rows(model)[row]
    choices = [peer.NO_REPACKING, peer.NO_FLASH_ATTENTION, *more]
    return peer.best_flags(rig, f"{model.name}, {row}", choices, partial(start_peer, model, streams), rate)


def shallow_rows(model: Model) -> dict[str, tuple[int, Rate, list[peer.Flags]]]:
    return {
        "one stream": (1, partial(loads.decode_rate, model, 1), []),
        "a prompt": (1, partial(loads.prompt_rate, model), [peer.SMALL_BATCHES]),
        "16 streams": (STREAMS, partial(loads.decode_rate, model, STREAMS), [peer.ONE_CACHE]),
    }


def shallow(rig: Rig, name: str) -> Iterator[Row]:
    model = model_named(rig, name)
    flags = {row: shallow_flags(rig, model, row) for row in shallow_rows(model)}
    ours = server_of(
        one_worker(
            rig,
            model.path,
            len(rig.cores),
            flags=SHALLOW,
        )
    )
    most = limits(rig)
    products = f"{most.byte_products / 1e9:.0f} G of bytes and {most.float_products / 1e9:.0f} G of floats"
    print(
        f"| {name}: the limits | {most.bytes_read / 1e9:.1f} GB/s | products: {products} | | | |", flush=True
    )
    targets = (1.2, 2.2, 2.5) if name == "experts" else (1.2, 1.5, 1.9)
    times = CLOSE_CALL if name == "experts" else 1
    for (row, (streams, rate, _)), target in zip(shallow_rows(model).items(), targets, strict=True):
        mine, theirs = race(rig, ours, partial(start_peer, model, streams, flags=flags[row]), rate, times)
        tokens = loads.PROMPT_TOKENS if row == "a prompt" else 1
        work = model.work(streams, tokens, 0)
        result = compare(f"{name}, {row}", mine, "llama.cpp", theirs, target)
        yield against_limit(result, mine, streams * tokens, work, most, flags[row])


def start_deep_peer(model: Model, rig: Rig, flags: peer.Flags) -> Server:
    """Its cache of the history is saved on first use, and read again before each request."""
    folder = BUILD / "bench" / "peer-caches"
    folder.mkdir(exist_ok=True)
    server = llama_cpp(
        rig, 1, "--ctx-size", DEEP_CONTEXT, "--slot-save-path", folder, *flags, gguf=model.path
    )
    saved = {"filename": f"{model.name}{'-no-flash' if peer.NO_FLASH_ATTENTION[0] in flags else ''}.bin"}
    if not (folder / saved["filename"]).exists():
        loads.complete(server, loads.history(model), 1)
        loads.post(server, "/slots/0?action=save", saved)
    server.prepare = partial(loads.post, server, "/slots/0?action=restore", saved)
    return server


def prepared(rate: Callable[[Model, Server], float], model: Model, server: Server) -> float:
    server.prepare()
    return rate(model, server)


def deep(rig: Rig, name: str) -> Iterator[Row]:
    model = model_named(rig, name)
    start = partial(start_deep_peer, model)
    rows = {
        "one stream": (loads.deep_decode_rate, 1),
        "a prompt": (loads.deep_prompt_rate, loads.deep_prompt_tokens(model)),
    }
    flags = {}
    for row, (rate, _) in rows.items():
        # Depth changes only attention, so the other flags are those that were best without it.
        others = [flag for flag in shallow_flags(rig, model, row) if flag not in peer.NO_FLASH_ATTENTION]
        flags[row] = peer.best_flags(
            rig,
            f"{name}, {row}, deep",
            [peer.NO_FLASH_ATTENTION],
            start,
            partial(prepared, rate, model),
            others,
        )
    ours = server_of(
        one_worker(
            rig,
            model.path,
            len(rig.cores),
            flags=["--context", min(DEEP_CONTEXT, model.key("context_length")), "--no-speculation"],
        )
    )
    loads.complete(ours, loads.history(model), 1)
    most = limits(rig)
    for row, (rate, tokens) in rows.items():
        mine, theirs = race(rig, ours, partial(start, flags=flags[row]), partial(prepared, rate, model))
        result = compare(f"{name}, {row}, {loads.DEPTH} deep", mine, "llama.cpp", theirs, 1.3)
        yield against_limit(result, mine, tokens, model.work(1, tokens, loads.DEPTH), most, flags[row])


def split(rig: Rig, name: str) -> Iterator[Row]:
    model = model_named(rig, name)
    rate = partial(loads.decode_rate, model, STREAMS)

    def start(rig: Rig, flags: peer.Flags) -> Server:
        return llama_cpp_rpc(rig, STREAMS, *flags, gguf=model.path)

    flags = peer.best_flags(
        rig, f"{name}, split", [peer.HEAD_IN_SERVER, peer.NO_FLASH_ATTENTION, peer.ONE_CACHE], start, rate
    )
    cluster = two_workers(rig, model.path)
    mine, theirs = race(rig, server_of(cluster), partial(start, flags=flags), rate)
    result = compare(f"{name}, two workers, 16 streams", mine, "llama.cpp RPC", theirs, 3.0)
    yield against_limit(result, mine, STREAMS, model.work(STREAMS, 1, 0), limits(rig), flags)

    def predicted() -> float:
        profiles = profile(rig, model.path, {"first": rig.pin(0), "second": rig.pin(1)})
        lengths = loads.SHORT_PROMPT_TOKENS, loads.REPLY_TOKENS
        return float(simulate(cluster, profiles, LOOPBACK, STREAMS, 1, lengths)["decode_tokens_per_s"])

    sides: dict[str, Callable[[], float]] = {"said": predicted, "seen": partial(rate, server_of(cluster))}
    runs = rig.interleave(sides, CLOSE_CALL)
    cells = (
        f"{name}, two workers, predicted",
        f"simulated: {spread(runs['said'])}",
        f"real: {spread(runs['seen'])}",
    )
    yield Row(*cells, ratios(runs["said"], runs["seen"]), 0.9, 1.1)


def long_prompt(rig: Rig, name: str) -> Iterator[Row]:
    """llama.cpp has the flags that were best for a prompt."""
    model = model_named(rig, name)
    context = loads.LONG_PROMPT_TOKENS + 96
    ours = server_of(
        one_worker(
            rig,
            model.path,
            len(rig.cores),
            flags=["--context", context, "--no-speculation", "--no-prefix-cache"],
        )
    )
    theirs = llama_cpp(
        rig, 5, "--ctx-size", 5 * context, *shallow_flags(rig, model, "a prompt"), gguf=model.path
    )
    loads.prompt_rate(model, ours)
    alone_s, _ = loads.complete(ours, loads.tokens(model, loads.LONG_PROMPT_TOKENS), 1)
    mine, peers = (loads.prompt_beside_streams(model, server) for server in (ours, theirs))
    setting = f"{name}, a prompt of {loads.LONG_PROMPT_TOKENS} tokens beside four streams"
    yield Row(
        f"{setting}: its first token",
        f"{mine.first_token_s:.1f} s",
        f"alone: {alone_s:.1f} s",
        [mine.first_token_s / alone_s],
        at_most=1.5,
        note=f"llama.cpp: {peers.first_token_s:.1f} s",
    )
    stretch = [
        f"{side.p99_gap_s / side.median_gap_s:.0f} times the undisturbed {1e3 * side.median_gap_s:.0f} ms"
        for side in (mine, peers)
    ]
    yield Row(
        f"{setting}: their p99 gap",
        f"{mine.p99_gap_s:.2f} s, {stretch[0]}",
        f"llama.cpp: {peers.p99_gap_s:.2f} s, {stretch[1]}",
        [mine.p99_gap_s / peers.p99_gap_s],
        at_most=1,
    )


def types(rig: Rig) -> Iterator[Row]:
    """Two of Llama 3.1 8B's layers, all in one type. Of these types, the last two are left to ggml."""
    for kind in ("q2_K", "q3_K", "iq2_xxs", "iq2_s", "iq3_xxs", "iq3_s", "iq1_s", "q4_1"):
        with ExitStack() as stack:
            own = replace(rig, stack=stack)
            path = own.folder() / "model.gguf"
            command = [TOOLS / "random_model", "llama3.1-8b", path, "q8_0", 2, f"={kind}"]
            subprocess.run(list(map(str, command)), check=True)
            model = Model(kind, path)
            ours = server_of(one_worker(own, model.path, len(rig.cores), flags=SHALLOW))
            for row, (_, rate, _) in list(shallow_rows(model).items())[:2]:
                mine, theirs = race(own, ours, partial(start_peer, model, 1, flags=[]), rate)
                yield compare(f"{kind.upper()}, {row}", mine, "llama.cpp's defaults", theirs, 1.0)
