"""A harvest manager with a home of its own, driven through its command line. The tests use it too."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MILLRACE_BUILD", ROOT / "build"))
PROGRAM = BUILD / "bin" / "millrace-harvest"
EXAMPLES = ROOT / "examples" / "harvest"
BUILT_EXAMPLES = BUILD / "cmake" / "examples" / "harvest"
BUILT_BENCHMARKS = BUILD / "cmake" / "benchmarks" / "harvest"

Found = TypeVar("Found")


class Host:
    """Ends everything that it started when its `with` block does."""

    def __init__(self, *flags: str, manager: bool = True, **variables: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="millrace-harvest-")
        self.home = Path(self._folder.name)
        self.environment = os.environ | {
            "MILLRACE_HOME": str(self.home),
            "PYTHONPATH": os.pathsep.join(map(str, [BUILD / "python", EXAMPLES, ROOT])),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **variables,
        }
        self._processes: list[subprocess.Popen[str]] = []
        if manager:
            self.start_manager(*flags)

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in reversed(self._processes):
            process.terminate()
            process.send_signal(signal.SIGCONT)
            try:
                process.communicate(timeout=30)
            except (subprocess.TimeoutExpired, ValueError):
                process.kill()
                process.wait()
        self._folder.cleanup()

    def spawn(self, *command: object, **options: Any) -> subprocess.Popen[str]:
        options.setdefault("stdout", subprocess.PIPE)
        process = subprocess.Popen(list(map(str, command)), env=self.environment, text=True, **options)
        self._processes.append(process)
        return process

    def start_manager(self, *flags: str) -> None:
        with (self.home / "manager.log").open("a") as log:
            self.manager = self.spawn(PROGRAM, "start", *flags, stdout=log, stderr=log)
        until(lambda: self.json("list")["manager"], "the manager to start")

    def torchrun(self, ranks: int, *command: object, **options: Any) -> subprocess.Popen[str]:
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return self.spawn(*launcher, *local, *command, **options)

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(PROGRAM), *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)

    def output(self, *arguments: object) -> str:
        result = self.run(*arguments)
        if result.returncode != 0:
            raise RuntimeError(f"millrace harvest {arguments[0]} failed: {result.stderr}")
        return result.stdout

    def json(self, *arguments: object) -> Any:
        return json.loads(self.output(arguments[0], "--json", *arguments[1:]))

    def submit(self, *command: object, **flags: object) -> int:
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return int(self.output("submit", *options, "--", *command))

    def task(self, number: int) -> Any:
        return next(task for task in self.json("list")["tasks"] if task["id"] == number)

    def await_task(self, number: int, condition: Callable[[Any], object], limit_s: float = 120) -> Any:
        try:
            return until(lambda: condition(task := self.task(number)) and task, "a task", limit_s)
        except TimeoutError:
            raise TimeoutError(f"{self.task(number)}\n{self.output('logs', number)}") from None

    def await_end(self, number: int, limit_s: float = 120) -> Any:
        return self.await_task(number, lambda task: task["state"] == "stopped", limit_s)


def until(condition: Callable[[], Found], what: str, limit_s: float = 120) -> Found:
    end_s = time.monotonic() + limit_s
    while not (found := condition()):
        if time.monotonic() > end_s:
            raise TimeoutError(f"waited {limit_s} s for {what}")
        time.sleep(0.1)
    return found


def last_json(process: subprocess.Popen[str], limit_s: float = 900) -> Any:
    """Waits for the process, and returns the last line of its output that holds a JSON object."""
    output = process.communicate(timeout=limit_s)[0]
    if process.returncode != 0:
        raise RuntimeError(f"{process.args!r} failed:\n{output}")
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def check_targets(targets: dict[str, bool]) -> int:
    """Prints each target's verdict, and returns an exit status."""
    print()
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    return 0 if all(targets.values()) else 1
