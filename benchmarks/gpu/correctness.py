"""The steps of `make gpu-check` that compare logits and texts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import Journal
from benchmarks.serving.rig import Rig
from benchmarks.serving.servers import layers_of, new_cluster
from tests.architectures.models import GROUP_KINDS, KINDS, WITH_MTP, compare_cuts, worst, write_model
from tests.serving.cluster import MILLRACE

PROGRAMS = MILLRACE.parent
TOLERANCE = 0.03  # GPUs multiply in 8 and 16 bits.
PROMPT = "The old mill stood by the river, and"
Verdict = tuple[bool, str]


def report(journal: Journal, name: str, check: Callable[[], Verdict]) -> bool:
    def guarded() -> Verdict:
        try:
            return check()
        except (RuntimeError, TimeoutError) as error:
            return False, str(error)

    passed, detail = journal.once(name, guarded, is_final=lambda verdict: verdict[0])
    print(f"{name}: {'' if passed else 'FAILED: '}{detail}", flush=True)
    return bool(passed)


def logits(rig: Rig, journal: Journal, device: str) -> Iterator[bool]:
    folder = rig.folder()

    def at_every_cut(name: str, quantized: bool) -> Verdict:
        result = compare_cuts(write_model(folder, name, PROGRAMS, quantized), device, PROGRAMS)
        error = max(worst(result, "its kernels"), worst(result, "our kernels"))
        # Quantized products round their inputs, which turns any small difference into a larger one.
        limit = max(TOLERANCE, 2 * result["rounding"] * quantized)
        control = f"another prompt gives {result['control']:.1f}"
        detail = f"an error of {error:.0e}, where {limit:.0e} is allowed and {control}"
        return error <= limit < result["control"] / 3, detail

    def in_groups(name: str) -> Verdict:
        gguf = write_model(folder, name, PROGRAMS)
        most = max(compare_cuts(gguf, device, PROGRAMS, groups_against=gguf)["groups"].values())
        return most <= TOLERANCE, f"an error of {most:.0e}"

    for kind, name in KINDS.items():
        yield report(journal, f"{kind}, Q4_0", partial(at_every_cut, name, True))
        yield report(journal, f"{kind}, F32", partial(at_every_cut, name, False))
    for kind, name in GROUP_KINDS.items():
        yield report(journal, f"{kind}, in groups", partial(in_groups, name))


def layouts_agree(rig: Rig, device: str) -> Verdict:
    gguf = write_model(rig.folder(), KINDS["delta-net"], PROGRAMS)
    layers = layers_of(gguf)
    whole = {"whole": (0, layers)}
    halves = {"first": (0, layers // 2), "last": (layers // 2, layers)}
    plenty = ["--memory", "200MB"]
    cramped = ["--memory", f"{gguf.stat().st_size * 9 // 10}B", "--host-memory", "1GB"]
    texts = []
    for layout, flags in ((whole, plenty), (halves, plenty), (whole, cramped)):
        with ExitStack() as stack:
            cluster = new_cluster(replace(rig, stack=stack))
            cluster.serve(gguf, "--context", 64, "--plan", cluster.plan(layout))
            for name in layout:
                cluster.worker(name, "--device", device, *flags)
            texts.append(cluster.complete(PROMPT, 8))
            spilled = max(node["host_expert_layers"] for node in cluster.nodes().values())
    return len(
        set(texts)
    ) == 1 and spilled > 0, f"{texts}, the last with the experts of {spilled} layers in main memory"


def reply(rig: Rig, device: str, gguf: Path, workers: int, *flags: object) -> tuple[str, dict[str, Any]]:
    with ExitStack() as stack:
        cluster = new_cluster(replace(rig, stack=stack))
        cluster.serve(gguf, "--context", 64, "--wait-for", workers, *flags)
        for index in range(workers):
            cluster.worker(f"worker-{index}", "--device", device, "--memory", "300MB")
        cluster.wait_for_drafter()
        return cluster.complete(PROMPT, 16, ignore_eos=True), cluster.describe()


def group_agrees(rig: Rig, device: str) -> Verdict:
    gguf = write_model(rig.folder(), GROUP_KINDS["experts"], PROGRAMS)
    alone, _ = reply(rig, device, gguf, 1, "--no-speculation")
    grouped, cluster = reply(rig, device, gguf, 2, "--tensor-parallel", 2)
    return alone == grouped and all(node["group"] for node in cluster["nodes"]), f"{[alone, grouped]}"


def drafts_agree(rig: Rig, device: str, name: str, drafts_itself: bool) -> Verdict:
    gguf = write_model(rig.folder(), name, PROGRAMS)
    plain, _ = reply(rig, device, gguf, 1, "--no-speculation")
    drafted, cluster = reply(
        rig, device, gguf, 1, *(["--draft", gguf, "--draft-device", device] if drafts_itself else [])
    )
    guesses = cluster["requests"]["guessed_tokens"]
    return plain == drafted and guesses > 0, f"{[plain, drafted]}, with {guesses} guesses"


def serving(rig: Rig, journal: Journal, device: str) -> Iterator[bool]:
    checks = {
        "Unsplit, split and cramped": partial(layouts_agree, rig, device),
        "Alone and in a group": partial(group_agrees, rig, device),
        "Without and with a draft model": partial(drafts_agree, rig, device, GROUP_KINDS["experts"], True),
        "Without and with MTP": partial(drafts_agree, rig, device, WITH_MTP[3], False),
    }
    for name, check in checks.items():
        yield report(journal, name, check)
