"""This build of Millrace against another, in each setting that the other cases give a rate for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.serving.peer_cases import copying_rate
from benchmarks.serving.results import Row, compare
from benchmarks.serving.rig import SLOWED, Rig, Server
from benchmarks.serving.servers import one_worker, server_of, two_workers
from tests.serving.cluster import Cluster, import_model

DRAFTED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def load(streams: int, waves: int = 2) -> Callable[[Server], float]:
    return lambda server: server.load(streams, waves).rate


def against(rig: Rig, other: Path) -> Iterator[Row]:
    """The goal is to be at most 3% slower."""
    gguf, gpt2 = rig.gguf, import_model("openai-community/gpt2", "q8_0")
    alone = partial(one_worker, gguf=gguf, threads=len(rig.cores))
    distant = partial(two_workers, gguf=gguf, slow_link=True)
    settings: dict[str, tuple[Callable[[Rig], Cluster], Callable[[Server], float]]] = {
        "One worker, 1 stream": (alone, load(1)),
        "One worker, 16 streams": (alone, load(16)),
        "Two workers, 32 streams": (partial(two_workers, gguf=gguf), load(32)),
        "Two workers, 32 streams, 20 ms": (distant, load(32)),
        "One stream, 20 ms": (distant, load(1, 1)),
        "One stream, 20 ms, reply repeats prompt": (partial(distant, flags=["--context", 512]), copying_rate),
        "One stream, 20 ms, with a draft model": (
            partial(
                two_workers,
                gguf=import_model(DRAFTED_MODEL, "q8_0"),
                slow_link=True,
                flags=["--context", 512, "--draft", gguf],
            ),
            load(1, 1),
        ),
        "GPT-2, two workers, 32 streams": (partial(two_workers, gguf=gpt2), load(32)),
        "GPT-2, one core, 16 streams": (
            partial(one_worker, gguf=gpt2, threads=1, prefix=rig.pin(0)),
            load(16),
        ),
        "One worker slowed, 32 streams": (partial(two_workers, gguf=gguf, second=SLOWED), load(32)),
    }
    for setting, (start, rate) in settings.items():
        with ExitStack() as stack:
            servers = {
                side: server_of(start(replace(rig, stack=stack, millrace=program)))
                for side, program in (("ours", rig.millrace), ("other", other / "millrace"))
            }
            ours, theirs = rig.interleave({side: partial(rate, servers[side]) for side in servers}).values()
        yield compare(setting, ours, "the other build", theirs, 0.97)
