"""Prints the results on Helix's published cases as Markdown tables. Exits with 1 if a goal is missed."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from benchmarks.planning import cases
from benchmarks.planning.cases import GEO, HETERO, OUTPUT, SINGLE, Case, run, two_at_a_time
from benchmarks.planning.catalogue import median_errors
from benchmarks.planning.regions import found_over_planted
from benchmarks.planning.together import CASES, multiples

missed: list[str] = []


def goal(text: str, met: bool) -> str:
    if not met:
        missed.append(text)
    return text if met else f"{text} MISSED"


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in [columns, ["---"] * len(columns), *rows]:
        print(
            "| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )


@cache
def our_plan(case: Case) -> tuple[Path, float]:
    path = OUTPUT / f"{case.cluster}-{case.model}.json"
    return path, run("plan", *case.inputs, *cases.LENGTHS, "--time-limit", "60s", "-o", path)["wall_s"]


def published() -> None:
    def flow_row(case: Case) -> list[object]:
        flow, theirs = case.flow("--from", case.layout("helix"))["flow_tokens_per_s"], cases.FLOWS[case][0]
        return [case, f"{theirs:.2f}", goal(f"{flow:.2f}", abs(flow - theirs) <= 0.01)]

    def served_row(case: Case) -> list[object]:
        parts, theirs = case.helix_parts(), cases.SERVED[case][0]
        ours = sum(part.served_as_published(part.layout("helix")) for part in parts)
        error = ours / theirs - 1
        return [case, theirs, ours, goal(f"{error:+.1%}", abs(error) <= (0.02 if len(parts) > 1 else 0.12))]

    table("Max flow of Helix's layouts", ["Case", "Published", "Recomputed"], map(flow_row, cases.FLOWS))
    table(
        "Helix's layouts under Helix's scheduler, decode tokens/s",
        ["Case", "Published", "Simulated", "Difference"],
        two_at_a_time(served_row, cases.SERVED),
    )


def flow() -> None:
    def row(case: Case) -> list[object]:
        theirs, their_seconds, target = cases.FLOWS[case]
        plan = case.flow("--time-limit", "10s")
        found = plan["flow_tokens_per_s"]
        bound = "optimal" if plan["optimal"] else f"{plan['flow_bound_tokens_per_s']:.2f}"
        ours = goal(f"{found:.2f} ({plan['wall_s']:.2f} s)", found >= target - 0.005)
        return [case, f"{theirs} ({their_seconds} s)", ours, str(target), bound]

    table("Max flow found on one core", ["Case", "Helix", "Millrace", "Goal", "Bound"], map(row, cases.FLOWS))


def served() -> None:
    def row(case: Case) -> list[object]:
        layout, seconds = our_plan(case)
        theirs, target = cases.SERVED[case]
        result = case.simulate(layout)
        rate, failed = result["decode_tokens_per_s"], result["requests_failed"]
        ours = goal(f"{rate:.1f}", rate >= target and failed == 0)
        return [case, theirs, ours, target, f"{rate / theirs:.2f}x", failed, f"{seconds:.0f} s"]

    def parts_row(case: Case) -> list[object]:
        layout, _ = our_plan(case)
        scheduling = sum(part.served(part.layout("helix")) for part in case.helix_parts())
        neither = sum(
            part.served(part.layout("helix"), *part.capacities, "--policy", "helix")
            for part in case.helix_parts()
        )
        placement = case.served(layout, *case.capacities, "--policy", "helix")
        return [
            case,
            neither,
            placement,
            scheduling,
            case.served(layout, "--kv-fill", 0.85),
            case.served(layout, "--bill-slices", 250),
        ]

    def online_row(case: Case) -> list[object]:
        load, *theirs = cases.ONLINE[case]
        arrivals = cases.HELIX / "traces" / "azure_conv_arrivals.csv"
        result = case.simulate(
            our_plan(case)[0],
            "--arrivals",
            arrivals,
            "--rate",
            load / cases.MEAN_REQUEST_TOKENS,
            "--warmup",
            "0s",
        )
        ours = [result["token_gap_s"]["p50"], result["token_gap_s"]["p95"], result["ttft_s"]["p95"]]
        return [
            case,
            load,
            *(goal(f"{a:.2f} ({b})", a <= 0.75 * b) for a, b in zip(ours, theirs, strict=True)),
        ]

    table(
        "Decode tokens/s",
        ["Case", "Helix", "Millrace", "Goal", "Gain", "Dropped", "Planning"],
        two_at_a_time(row, cases.SERVED),
    )
    table(
        "Where the gain comes from, decode tokens/s",
        [
            "Case",
            "Helix's placement and scheduler",
            "Our placement alone",
            "Our scheduler alone",
            "Both, KV to 85%",
            "Both, slices billed as 250",
        ],
        two_at_a_time(parts_row, cases.SERVED),
    )
    table(
        "Latency in seconds at Helix's online loads (Helix's in brackets)",
        ["Case", "Offered tokens/s", "Token gap, median", "Token gap, p95", "First token, p95"],
        two_at_a_time(online_row, cases.ONLINE),
    )


def baselines() -> None:
    methods = ["petals", "swarm", "homogeneous", "separate", "separate-plus"]

    def cell(case: Case, method: str) -> str:
        path = OUTPUT / f"{case.cluster}-{case.model}-{method}.json"
        plan = case.flow("--method", method, "-o", path)
        if not plan:
            return "does not fit"
        rate = case.served(path, "--duration", "600s")
        return f"{plan['flow_tokens_per_s']:.0f} / {rate:.0f}"

    table(
        "Baseline placements: max flow / decode tokens/s under our scheduler",
        ["Case", "Petals", "Swarm", "Homogeneous", "SP", "SP+"],
        two_at_a_time(lambda case: [case, *(cell(case, method) for method in methods)], cases.SERVED),
    )


def ablations() -> None:
    placements = {SINGLE: (230.8, 194.5, 109.4), GEO: (98.0, 66.6, 41.6)}
    schedulers = {"helix": 99.8, "swarm": 81.7, "random": 87.4, "shortest-queue": 83.6}

    def placement_row(case: Case) -> list[object]:
        pairs = zip(("helix", "petals", "swarm"), placements[case], strict=True)
        return [
            case,
            *(f"{case.served_as_published(case.layout(name)):.1f} ({theirs})" for name, theirs in pairs),
        ]

    def scheduler_cell(policy: str) -> str:
        load = () if policy == "helix" else ("--concurrency", 180)
        return (
            f"{GEO.served_as_published(GEO.layout('helix_paper'), policy, *load):.1f} ({schedulers[policy]})"
        )

    def milp_row(case: Case) -> list[object]:
        variants = [(), ("--prune", 0), ("--no-warm-start",), ("--no-warm-start", "--prune", 0)]
        plans = two_at_a_time(
            lambda flags: case.flow("--method", "milp", "--no-overlap", "--time-limit", "5s", *flags),
            variants,
        )
        return [case, *(f"{plan['flow_tokens_per_s']:.2f}" if plan else "none found" for plan in plans)]

    table(
        "Placement, under Helix's scheduler (published in brackets)",
        ["Case", "Helix", "Petals", "Swarm"],
        two_at_a_time(placement_row, placements),
    )
    ours = GEO.served(GEO.layout("helix_paper"), *cases.PUBLISHED_WINDOW)
    table(
        "Scheduler, on one of Helix's layouts (published in brackets)",
        ["Case", "Millrace", "Helix", "Swarm", "Random", "Shortest queue"],
        [[GEO, ours, *two_at_a_time(scheduler_cell, schedulers)]],
    )
    table(
        "Pruning and warm start: the MILP's flow after 5 s",
        ["Case", "Both", "No pruning", "No warm start", "Neither"],
        map(milp_row, (cases.SMALL, GEO, HETERO)),
    )


def copies_of_single(copies: int) -> Path:
    cluster = OUTPUT / f"single24-times-{copies}.toml"
    groups = "".join(
        f'[[machines]]\ndevice = "{kind}"\ncount = {copies * count}\n'
        for kind, count in (("A100", 4), ("L4", 8), ("T4", 12))
    )
    cluster.write_text(f'network = {{ bandwidth = "1GB/s", latency = "1ms" }}\n{groups}')
    return cluster


def scale() -> None:
    command = [
        cases.MILLRACE,
        "simulate",
        *SINGLE.inputs,
        *cases.LENGTHS,
        "--plan",
        our_plan(SINGLE)[0],
        "--json",
    ]
    start = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6
    table(
        "Simulating 600 + 1800 s",
        ["Case", "Time", "Peak memory"],
        [
            [
                SINGLE,
                goal(f"{seconds:.2f} s", status == 0 and seconds < 2),
                goal(f"{megabytes:.0f} MB", megabytes < 100),
            ]
        ],
    )

    cluster = copies_of_single(10)
    plan = run(
        "plan", cluster, *SINGLE.inputs[1:], *SINGLE.capacities, "--objective", "flow", "--time-limit", "10s"
    )
    gap = goal(f"{plan['gap_to_bound']:.1%}", plan["gap_to_bound"] <= 0.1)
    table(
        "Ten copies of `single24` as one cluster",
        ["Machines", "Max flow", "Area bound", "Gap", "Time"],
        [
            [
                len(plan["nodes"]),
                plan["flow_tokens_per_s"],
                plan["flow_bound_tokens_per_s"],
                gap,
                f"{plan['wall_s']:.1f} s",
            ]
        ],
    )


def scaling() -> None:
    def cpu_s_and_rate(copies: int) -> tuple[float, float]:
        cluster, plan = copies_of_single(copies), OUTPUT / "copies.json"
        flags = ["--model", "llama2-70b", "--context", 4096, *cases.AS_HELIX, "--time-limit", "3s"]
        run("plan", cluster, *flags, "-o", plan)
        before_s = os.times().children_user
        result = run("simulate", cluster, "--plan", plan, "--warmup", "60s", "--duration", "200s")
        return os.times().children_user - before_s, result["decode_tokens_per_s"]

    cpu, tokens = (large / small for small, large in zip(cpu_s_and_rate(1), cpu_s_and_rate(10), strict=True))
    table(
        "Simulating ten times the machines",
        ["Times the tokens", "Times the CPU"],
        [[tokens, goal(f"{cpu:.1f}", cpu < 1.25 * tokens)]],
    )


def regions() -> None:
    ratios = sorted(two_at_a_time(lambda seed: found_over_planted(seed, OUTPUT), range(50)))
    table(
        "Flow found over flow planted, on 50 clusters of regions",
        ["Least", "Median", "Most"],
        [[goal(f"{ratios[0]:.4f}", ratios[0] >= 1 - 1e-6), f"{ratios[25]:.2f}", f"{ratios[-1]:.2f}"]],
    )


def together() -> None:
    def row(name: str) -> list[object]:
        ours, split = multiples(name, OUTPUT)
        return [name, ours, split, goal(f"{ours / split:.2f}", ours > split)]

    table(
        "Two models, tokens/s for each unit of demand",
        ["Pool", "Together", "Best split by type", "Ratio"],
        map(row, CASES),
    )


def catalogue() -> None:
    print("\n### The catalogue against llama.cpp's published results\n", flush=True)
    check = [
        cases.ROOT / "build/cmake/benchmarks/planning/catalogue_check",
        Path(__file__).with_name("published.csv"),
    ]
    goal("published results", subprocess.run(check, check=False).returncode == 0)
    held_out, fitted = median_errors("llama1_30b"), median_errors("llama2_70b")
    table(
        "The catalogue against Helix's measured layer times, median error",
        ["Device", "30B decode", "30B prompt", "70B decode (fitted)", "70B prompt (fitted)"],
        [
            [
                device,
                *(goal(f"{error:.0%}", error <= 0.25) for error in errors),
                *(f"{error:.0%}" for error in fitted[device]),
            ]
            for device, errors in held_out.items()
        ],
    )


def experts() -> None:
    cluster = cases.HELIX.parent / "cases" / "planning" / "two-boxes.toml"
    inputs = [cluster, "--model", "qwen3-235b-a22b", "--quantize", "q4_0", "--context", 40000]
    plan = OUTPUT / "two-boxes.json"
    run("plan", *inputs, *cases.AS_HELIX, "-o", plan)

    def measure(users: int) -> list[float]:
        """Tokens a second and the median first token, for us and then for Helix's scheduler."""
        flags = [*inputs, "--plan", plan, "--concurrency", users, "--policy"]
        both = [run("simulate", *flags, policy) for policy in ("millrace", "helix")]
        return [figure for one in both for figure in (one["decode_tokens_per_s"], one["ttft_s"]["p50"])]

    rows = dict(zip(range(1, 65), two_at_a_time(measure, range(1, 65)), strict=True))
    table(
        "Qwen3-235B-A22B on two boxes",
        ["Users", "Tokens/s", "First token, s", "Helix's scheduler: tokens/s", "First token, s"],
        [[users, *rows[users]] for users in (1, 2, 3, 4, 8, 16, 32, 64)],
    )
    step = min(rows[users + 1][0] / rows[users][0] for users in range(1, 64))
    rate = min(row[0] / row[2] for row in rows.values())
    wait = max(row[1] / row[3] for row in rows.values())
    table(
        "The worst ratios from 1 to 64 users",
        ["Tokens/s, over one user fewer", "Tokens/s, over Helix's", "First token, over Helix's"],
        [[goal(f"{step:.4f}", step >= 1), goal(f"{rate:.4f}", rate >= 1), goal(f"{wait:.2f}", wait <= 1.5)]],
    )


def main() -> int:
    tables = {
        one.__name__: one
        for one in (
            published,
            flow,
            served,
            baselines,
            ablations,
            scale,
            scaling,
            catalogue,
            experts,
            regions,
            together,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(tables), help="default: all")
    chosen = parser.parse_args().tables or list(tables)
    if not cases.HELIX.is_dir():
        parser.error(f"Helix's data is not in {cases.HELIX}")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    print("Every throughput and latency below is simulated from Helix's profiles.")
    for name in chosen:
        start = time.monotonic()
        tables[name]()
        print(f"({name}: {time.monotonic() - start:.0f} s)", file=sys.stderr)
    print(f"\n{len(missed)} goals missed." if missed else "\nEvery goal is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
