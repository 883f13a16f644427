"""Side tasks that work in steps."""

# ruff: noqa: B027 (the optional hooks are empty on purpose)

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path

from . import _core


class IterativeTask(ABC):
    """A side task that works in short steps. Only `step` is required.

    submitted --create--> created --init--> paused --start--> running --pause--> paused ... --stop--> stopped
    """

    def create(self) -> None:
        """Loads what the task needs into host memory. It runs outside bubbles: leave the device alone."""

    def init(self) -> None:
        """Moves the task's state to the device, inside a bubble."""

    def start(self) -> None:
        """Called before the first step of a run of steps."""

    @abstractmethod
    def step(self) -> bool:
        """One unit of work; False when the task is finished. `run` waits for the CUDA work it queues."""

    def pause(self) -> None:
        """Called after the last step of a run of steps."""

    def stop(self) -> None:
        """Releases everything, whether the task finished, was cancelled or was ended."""

    def save(self, folder: Path) -> None:
        """Writes progress into the empty `folder`, to resume from if the process must end."""

    def restore(self, folder: Path) -> None:
        """Called after `init`, if an earlier run saved."""


def device() -> str:
    """The device of the stage that this side task was placed on; "cpu" when it runs by itself."""
    name = os.environ.get("MILLRACE_TASK_DEVICE", "cpu")
    return "cpu" if name.startswith("emulated:") else name


class _Hooks:
    """A task's hooks, in the form that the core calls."""

    def __init__(self, task: IterativeTask) -> None:
        self.task = task
        self.create, self.init, self.start = task.create, task.init, task.start
        self.pause, self.stop = task.pause, task.stop

    def step(self) -> bool:
        more = self.task.step()
        if more is None:
            raise TypeError(
                f"{type(self.task).__name__}.step must return True to go on, or False when finished"
            )
        return bool(more)

    def save(self, folder: bytes) -> bool:
        self.task.save(Path(os.fsdecode(folder)))
        return type(self.task).save is not IterativeTask.save

    def restore(self, folder: bytes) -> None:
        self.task.restore(Path(os.fsdecode(folder)))


def run(task: IterativeTask) -> None:
    """Runs `task` in bubbles if the manager started this process, and otherwise straight through.

    It returns only once the task has finished. If it is ended or cancelled it raises SystemExit(75), so
    nothing after it takes part of a result for the whole.
    """
    if not isinstance(task, IterativeTask):
        raise TypeError(f"harvest.run takes an instance of harvest.IterativeTask, not {task!r}")
    if not _core.run(_Hooks(task)):
        raise SystemExit(os.EX_TEMPFAIL)
