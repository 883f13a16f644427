"""A pipeline stage, marked by hand."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from . import _core

_stages: weakref.WeakSet[Stage] = weakref.WeakSet()


class Stage(_core.Stage):
    """One stage of a pipeline, which offers its waits to this host's side tasks.

    Mark each wait as `with stage.bubble("label"): ...`. It works with or without a manager.

    Args:
        index: The stage's place in its pipeline.
        device: "cpu", "cuda:N" (or a torch.device), or "emulated:NAME" for rehearsals.
        job: Names the pipeline in reports; by default, the script's name.
        memory_bytes: The most that side tasks may hold here; by default, what is free less some headroom.
        slowdown_budget: The share of its time that the job may lose; by default, the manager's budget.
        latency_budget_s: How long after a bubble's end a step may still be running.
        stage_count: How many stages the job has, replicas included. They share the budget.
    """

    def __init__(
        self,
        index: int = 0,
        device: object = "cpu",
        *,
        job: str | None = None,
        memory_bytes: int = 0,
        slowdown_budget: float = 0.0,
        latency_budget_s: float = 0.0,
        stage_count: int = 1,
    ) -> None:
        if memory_bytes < 0:
            raise ValueError("memory_bytes must not be negative")
        name = str(device).strip().lower()
        torch = sys.modules.get("torch")
        cuda = torch.cuda if torch and name.startswith("cuda") and torch.cuda.is_available() else None
        if cuda and name == "cuda":
            name = f"cuda:{cuda.current_device()}"
        super().__init__(
            index,
            name,
            job or script_name(),
            int(memory_bytes),
            slowdown_budget,
            latency_budget_s,
            stage_count,
        )
        if cuda and (ordinal := int(name.removeprefix("cuda:"))) < cuda.device_count():
            self.use_stream(lambda: cuda.current_stream(ordinal).cuda_stream)
        _stages.add(self)

    def __enter__(self) -> Stage:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def script_name() -> str:
    name = os.path.basename(sys.argv[0] if sys.argv else "")
    return name.encode(errors="replace").decode() if name and not name.startswith("-") else "python"


@contextmanager
def suspend(timeout_s: float = 120.0) -> Iterator[None]:
    """Parks the side tasks of this process's stages, so the block has their GPU memory.

    Raises:
        TimeoutError: If a task has not been parked after `timeout_s`. The block is then not run.
    """
    stages = list(_stages)
    released = [stage._suspend(timeout_s) for stage in stages]
    try:
        if not all(released):
            raise TimeoutError(f"a side task still holds its memory after {timeout_s} s")
        yield
    finally:
        for stage in stages:
            stage._resume()
