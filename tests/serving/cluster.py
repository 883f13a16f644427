"""A real coordinator and real workers, for tests and benchmarks."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

MILLRACE = (
    Path(os.environ.get("MILLRACE_BIN", Path(__file__).resolve().parents[2] / "build" / "bin")) / "millrace"
)
TOKEN = "a token that only tests use"
T = TypeVar("T")

# The system picks ports from 32,768 upwards for other sockets, so nothing takes one of these by chance.
_unused_ports = iter(range(20_000 + os.getpid() % 100 * 100, 32_768))
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition: Callable[[], T | None], what: str, timeout_s: float = 90) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return value


def free_port() -> int:
    """A port that is still free when a process that starts later listens on it. Each call gives another."""
    for port in _unused_ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def import_model(model: str | Path, quantize: str) -> Path:
    """The GGUF for a model, in the user's own cache so that later runs find it."""
    command: list[str | Path] = [MILLRACE, "import", model, "--quantize", quantize]
    return Path(subprocess.check_output(command, text=True).strip())


@dataclass
class Process:
    popen: subprocess.Popen[bytes]
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def wait(self) -> int:
        return self.popen.wait(90)

    def memory_bytes(self, field: str = "VmRSS") -> int:
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return 1024 * int(status.split(field + ":")[1].split()[0])

    def children(self) -> list[int]:
        pid = self.popen.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def cpu_s(self) -> float:
        fields = Path(f"/proc/{self.popen.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Cluster:
    """Each process has a MILLRACE_HOME of its own under `folder`, as if on its own machine."""

    def __init__(self, folder: Path, program: Path = MILLRACE) -> None:
        self.folder = folder
        self.program = program
        self.processes: list[Process] = []
        self.workers: dict[str, Process] = {}
        self.model = ""
        self.url = ""
        self.address = ""
        self.variables: dict[str, str] = {}  # For the processes that start from now on.

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        for process in self.processes:
            process.kill()
            if failure:
                print(f"--- {process.log_path.name}\n{process.log[-3000:]}")

    def start(self, name: str, *arguments: object, prefix: Sequence[str] = (), token: str = TOKEN) -> Process:
        """Runs `millrace ARGUMENTS`, under a `prefix` such as taskset."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log_path = self.folder / f"{len(self.processes)}.log"
        variables = {"MILLRACE_TOKEN": token, "MILLRACE_HOME": str(self.home(name))} | self.variables
        with log_path.open("wb") as log:
            command = [*prefix, str(self.program), *map(str, arguments)]
            popen = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        self.processes.append(Process(popen, log_path))
        return self.processes[-1]

    def home(self, name: str) -> Path:
        return self.folder / re.sub(r"\W", "_", name)

    def serve(
        self, model: str | Path, *flags: object, prefix: Sequence[str] = (), token: str = TOKEN
    ) -> Process:
        """Starts the coordinator, on free ports and with no local worker unless `flags` say otherwise.

        The ports come from free_port(), so they are still free for a coordinator that is started again.
        """
        usual = {"--port": free_port(), "--cluster-port": free_port(), "--workers": 0}
        defaults: list[list[object]] = [[flag, value] for flag, value in usual.items() if flag not in flags]
        self.coordinator = self.start(
            "coordinator", "serve", model, *flags, *sum(defaults, []), prefix=prefix, token=token
        )

        def announcement() -> re.Match[str] | None:
            if self.coordinator.popen.poll() is not None:
                raise RuntimeError(self.coordinator.log)
            return re.search(r" at (http\S+); cluster port (\S+)", self.coordinator.log)

        self.model = str(model)
        self.url, self.address = wait_until(announcement, "the coordinator").groups()
        return self.coordinator

    def worker(self, name: str, *flags: object, prefix: Sequence[str] = (), token: str = TOKEN) -> Process:
        defaults = [pair for pair in (["--join", self.address], ["--threads", "1"]) if pair[0] not in flags]
        arguments = ["worker", "--name", name, *flags, *sum(defaults, [])]
        self.workers[name] = self.start(name, *arguments, prefix=prefix, token=token)
        return self.workers[name]

    def plan(self, layers: Mapping[str, tuple[int, int]], shares: Mapping[str, int] | None = None) -> Path:
        """A file for --plan. Workers with `shares` form a group with those that have the same layers."""
        self.folder.mkdir(parents=True, exist_ok=True)
        nodes: list[dict[str, object]] = [
            {"name": name, "layers": held} | ({"group": held[1], "share": shares[name]} if shares else {})
            for name, held in layers.items()
        ]
        path = self.folder / "plan.json"
        path.write_text(json.dumps({"version": 1, "nodes": nodes}))
        return path

    def open(self, path: str, body: object = None, method: str | None = None, key: str | None = None) -> Any:
        """The response, whatever its status."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return _direct.open(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            return refusal

    def describe(self) -> dict[str, Any]:
        with self.open("/cluster") as response:
            return dict(json.load(response))

    def nodes(self) -> dict[str, dict[str, Any]]:
        return {node["name"]: node for node in self.describe()["nodes"]}

    def layout(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(node["layers"]) for name, node in self.nodes().items() if node["state"] == "serving"
        }

    def healthy(self) -> bool:
        with self.open("/health") as response:
            return bool(response.status == 200)

    def wait_healthy(self) -> None:
        wait_until(self.healthy, "/health to be 200")

    def wait_for_drafter(self) -> None:
        """A model serves without drafts until its draft model, if it has one, has been loaded."""
        wait_until(
            lambda: self.describe().get("draft", {}).get("state", "serving") == "serving", "the drafter"
        )

    def wait_for_layout(self, layers: Mapping[str, tuple[int, int]]) -> None:
        def settled() -> bool:
            return self.layout() == layers and not any(node["unreachable"] for node in self.nodes().values())

        wait_until(settled, f"the layout {layers}")

    def complete(self, prompt: str | list[int], max_tokens: int, **parameters: object) -> str:
        """Greedy unless `parameters` say otherwise."""
        with self.open("/v1/completions", self.request(prompt, max_tokens) | parameters) as response:
            reply = json.load(response)
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        return str(reply["choices"][0]["text"])

    def request(self, prompt: str | list[int], max_tokens: int) -> dict[str, object]:
        return {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}

    def kill_all(self) -> None:
        for process in self.processes:
            process.kill()

    def interrupt(self) -> int:
        """Stops the coordinator as Ctrl-C does."""
        self.coordinator.signal(signal.SIGINT)
        return self.coordinator.wait()
