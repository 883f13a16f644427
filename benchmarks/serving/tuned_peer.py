"""Finds llama.cpp's best flags for each kind of work."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.serving.rig import BUILD, Rig, Server

Flags = list[str]
TRIAL_S = 3
NO_REPACKING = ["--no-repack"]
NO_FLASH_ATTENTION = ["--flash-attn", "off"]
SMALL_BATCHES = ["--ubatch-size", "128"]
ONE_CACHE = ["--kv-unified"]
HEAD_IN_SERVER = ["--override-tensor", "token_embd=CPU,output=CPU"]


def best_flags(
    rig: Rig,
    name: str,
    choices: Sequence[Flags],
    start: Callable[[Rig, Flags], Server],
    rate: Callable[[Server], float],
    given: Sequence[str] = (),
    exclusive: bool = False,
) -> Flags:
    """Keeps each choice that helps, or the best one if they are exclusive, until the peer is rebuilt."""
    path = BUILD / "bench" / "peer-flags" / f"{name}.json"
    if path.exists() and path.stat().st_mtime > (rig.llama_cpp / "llama-server").stat().st_mtime:
        return list(json.loads(path.read_text())["best"])

    def trial(flags: Flags) -> float:
        with ExitStack() as stack:
            server = start(replace(rig, stack=stack), flags)
            rates, end_s = [], time.monotonic() + TRIAL_S
            while time.monotonic() < end_s:
                rates.append(rate(server))
            tried[" ".join(flags)] = max(rates)
        return tried[" ".join(flags)]

    tried: dict[str, float] = {}
    best = list(given)
    fastest = trial(best)
    for choice in choices:
        flags = [*(given if exclusive else best), *choice]
        if (found := trial(flags)) > fastest:
            best, fastest = flags, found
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"best": best, "tried": tried}))
    return best
