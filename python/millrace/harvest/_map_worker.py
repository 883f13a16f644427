"""One of the side tasks that `millrace harvest map` submits. Its argument is the ledger's folder."""

from __future__ import annotations

import importlib
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ._ledger import Ledger
from ._map_versions import hashes_of, own_modules, pin_code, result_of, scripts_in
from ._model_server import ModelServer
from ._task import IterativeTask, run


def load_function(name: str) -> Any:
    source, _, function = name.rpartition(":")
    sys.path.insert(0, os.path.dirname(source) or ".")
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    return names[function]


def run_command(words: list[str], file: str, output: Path) -> str:
    """Its standard output appears under its final name only once it has succeeded."""
    result = result_of(file, output)
    if not result.exists():
        draft = result.with_name(f".{result.name}.draft")
        with draft.open("wb") as stream:
            subprocess.run([word.replace("{}", file) for word in words], stdout=stream, check=True)
            os.fsync(stream.fileno())
        draft.replace(result)
    return result.name


def function_of(job: dict[str, Any], ledger: Ledger, cleanup: ExitStack) -> Callable[[str], object]:
    if job["command"]:
        pin_code(ledger, hashes_of(scripts_in(job["command"])))
        return lambda file: run_command(job["command"], file, Path(job["output"]))
    if job["function"]:
        function: Callable[[str], object] = load_function(job["function"])
        pin_code(ledger, hashes_of([*own_modules(), *scripts_in([job["function"].rpartition(":")[0]])]))
        return function
    model = job["generate"] or job["embed"]
    server = cleanup.enter_context(ModelServer(model))
    pin_code(ledger, {model: server.model_hash()})
    return server.embed if job["embed"] else lambda prompt: server.generate(prompt, job["max_tokens"])


class MapTask(IterativeTask):
    def __init__(self, ledger: Ledger, job: dict[str, Any]) -> None:
        self.ledger, self.job = ledger, job
        self.cleanup = ExitStack()

    def create(self) -> None:
        self.function = function_of(self.job, self.ledger, self.cleanup)
        self.items = self.ledger.work(self.answer)

    def answer(self, line: bytes) -> bytes:
        item = json.loads(line)
        try:
            return json.dumps(self.function(item), ensure_ascii=False).encode(errors="backslashreplace")
        except Exception:
            print(f"This item failed: {item[:200]!r}", file=sys.stderr)
            raise

    def step(self) -> bool:
        # Whoever holds the rest will finish it, or be started again.
        return next(self.items, False)

    def stop(self) -> None:
        self.cleanup.close()


def main(folder: Path) -> None:
    job, ledger = json.loads((folder / "job.json").read_text()), Ledger(folder)
    run(MapTask(ledger, job))
    if ledger.is_whole() and not job["command"]:
        ledger.publish(Path(job["output"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
