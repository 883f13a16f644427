"""What a bubble mark costs a stage, and how soon after it a waiting task starts its first step."""

import json
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harvest.host import BUILT_BENCHMARKS, Host, check_targets, last_json, print_table, until

PROGRAM = BUILT_BENCHMARKS / "harvest_latency"
BUBBLES = 600


def time_with(context: Callable[[str], Any]) -> dict[str, dict[str, float]]:
    """Both edges of a `with` statement."""
    begin_s: list[float] = []
    end_s: list[float] = []
    for _ in range(BUBBLES):
        before_s = time.perf_counter()
        with context("wait"):
            begin_s.append(time.perf_counter() - before_s)
            time.sleep(0.003)
            before_s = time.perf_counter()
        end_s.append(time.perf_counter() - before_s)
        time.sleep(0.002)
    times = {"begin_s": sorted(begin_s), "end_s": sorted(end_s)}
    return {name: {"p50": one[BUBBLES // 2], "p99": one[BUBBLES * 99 // 100]} for name, one in times.items()}


def python_stage(device: str) -> None:
    from millrace import harvest

    with harvest.Stage(device=device, slowdown_budget=1) as stage:
        until(lambda: stage.activity().tasks, "the task")
        times = time_with(stage.bubble)
        if stage.activity().tasks[0].steps < BUBBLES:
            raise RuntimeError("the task missed most bubbles, so these marks woke nobody")
    print(json.dumps(times))


def measure(language: str, device: str) -> Any:
    with Host() as host:
        host.submit(PROGRAM, "task", host.home / "probe")
        if language == "Python":
            return last_json(host.spawn(sys.executable, "-m", __spec__.name, device))
        return last_json(host.spawn(PROGRAM, "stage", host.home / "probe", device, BUBBLES))


def main() -> int:
    results = {
        (language, device): measure(language, device)
        for language in ("C++", "Python")
        for device in ("cpu", "emulated:0")
    }
    control = {("Python, a free lock instead", "-"): time_with({"wait": threading.Lock()}.get)}

    def cell(times: Any) -> str:
        return f"{1e6 * times['p50']:.1f} ({1e6 * times['p99']:.0f})" if times else "-"

    print_table(
        f"Microseconds, as median (p99), over {BUBBLES} bubbles with a task waiting",
        ["Stage", "Device", "Begin mark", "End mark", "From the mark to the task's step"],
        (
            [*key, *(cell(times.get(name)) for name in ("begin_s", "end_s", "start_s"))]
            for key, times in (results | control).items()
        ),
    )
    marks = [times[name]["p50"] for times in results.values() for name in ("begin_s", "end_s")]
    starts = [times["start_s"]["p50"] for times in results.values() if "start_s" in times]
    return check_targets(
        {"a mark costs under 10 µs": max(marks) < 10e-6, "a task starts within 200 µs": max(starts) < 200e-6}
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        python_stage(sys.argv[1])
    else:
        sys.exit(main())
