"""The serving benchmarks; docs/benchmarks.md describes them. Exits with 1 if a row is under its floor."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.serving import (
    cluster_cases,
    draft_cases,
    format_cases,
    group_cases,
    models,
    other_build,
    peer_cases,
    prediction_cases,
    quality_cases,
    store_cases,
)
from benchmarks.serving.results import HEADER, Row, plot
from benchmarks.serving.rig import BUILD, Rig

PEER_CASES = [
    format_cases.types,
    group_cases.round_trips,
    draft_cases.drafts,
    peer_cases.single,
    peer_cases.rpc,
    peer_cases.slow_link,
    peer_cases.one_stream,
    quality_cases.perplexity,
    quality_cases.real_perplexity,
]
OWN_CASES = [
    cluster_cases.scaling,
    cluster_cases.unequal,
    cluster_cases.memory,
    cluster_cases.large,
    prediction_cases.prediction,
    prediction_cases.rehearsal,
    prediction_cases.coordinator,
]
Case = Callable[[Rig], Iterator[Row]]
KINDS = {"": format_cases.shallow, "-deep": format_cases.deep, "-split": format_cases.split}
CASES: dict[str, Case] = {
    name + kind: partial(case, name=name) for kind, case in KINDS.items() for name in models.NAMES
}
CASES |= {
    f"{name}-long-prompt": partial(format_cases.long_prompt, name=name) for name in ("dense", "experts")
}
CASES |= {f"{name}-group": partial(group_cases.group, name=name) for name in ("dense", "experts")}
CASES |= {
    f"{name}-pipelined-prompt": partial(group_cases.pipelined_prompt, name=name)
    for name in ("real", "dense", "experts")
}
CASES |= {case.__name__.replace("_", "-"): case for case in PEER_CASES + OWN_CASES}
STORE_CASES: dict[str, Case] = {
    f"{name}-{case.__name__}": partial(case, name=name)
    for case in (store_cases.store, store_cases.replay)
    for name in ("experts", "hybrid")
}
CASES |= STORE_CASES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="imported as Q8_0")
    parser.add_argument("--llama-cpp", type=Path, help="a folder with your own build of llama.cpp's programs")
    parser.add_argument("--against", type=Path, help="only race the build of Millrace that is in this folder")
    parser.add_argument(
        "--cores", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2], metavar="N"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=BUILD / "bench", help="for CASE.json and ratios.svg")
    arguments = parser.parse_args()
    if len(set(arguments.cores)) < 2 or arguments.repeats < 1:
        parser.error("the benchmarks need two cores and at least one repeat")
    if arguments.llama_cpp and not (arguments.llama_cpp / "llama-server").exists():
        parser.error(f"{arguments.llama_cpp} has no llama-server")
    return arguments


def main() -> int:
    arguments = parse()
    cases = {name: CASES[name] for name in arguments.cases or CASES}
    if arguments.against:
        cases = {"against": partial(other_build.against, other=arguments.against)}
    if not (arguments.llama_cpp or arguments.against) and any(
        case not in [*OWN_CASES, *STORE_CASES.values()] for case in cases.values()
    ):
        subprocess.run([Path(__file__).with_name("peer.sh"), BUILD / "peer"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.sched_setaffinity(0, arguments.cores)
    arguments.output.mkdir(parents=True, exist_ok=True)

    print(HEADER, flush=True)
    holds_floors = True
    for name, case in cases.items():
        rows = []
        with ExitStack() as stack:
            llama_cpp = arguments.llama_cpp or BUILD / "peer" / "bin"
            for row in case(Rig(arguments.model, llama_cpp, arguments.cores, arguments.repeats, stack)):
                print(row, flush=True)
                holds_floors &= row.meets_floor
                rows.append(asdict(row))
        (arguments.output / f"{name}.json").write_text(json.dumps({"version": 1, "rows": rows}))

    latest = [path for name in CASES if (path := arguments.output / f"{name}.json").exists()]
    plot(
        [Row(**row) for path in latest for row in json.loads(path.read_text())["rows"]],
        arguments.output / "ratios.svg",
    )
    return 0 if holds_floors else 1


sys.exit(main())
