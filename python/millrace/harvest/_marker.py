"""Names a trainer's waits by their place in its step, so that each recurs under one label."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from ._stage import Stage

Result = TypeVar("Result")

_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
)
_STEPS_OF_PATIENCE = 5


class UnsupportedError(Exception):
    """The framework lacks something that the hooks rely on."""


class Marker:
    """Marks the waits of the thread that runs the steps. Waits inside a marked wait are part of it."""

    # The marker whose trainer took a step most recently.
    current: Marker | None = None

    def __init__(self, stage: Stage, device: str) -> None:
        self.stage = stage
        self._device = device
        self._steps = 0
        self._thread: int | None = None
        self._prefix = ""
        self._counts: Counter[str] = Counter()
        self._in_step = False
        self._waiting = False

    def step(self, function: Callable[..., Result], prefix: Callable[[], str]) -> Callable[..., Result]:
        """Wraps a function that runs one step. Steps with another `prefix` have other bubbles."""

        @functools.wraps(function)
        def stepping(*args: Any, **kwargs: Any) -> Result:
            Marker.current = self
            self._thread = threading.get_ident()
            self._prefix = prefix()
            self._steps += 1
            if self._steps == _STEPS_OF_PATIENCE and not self._counts:
                print(
                    "millrace: this stage offers no bubbles, since its steps wait for no other stage.",
                    file=sys.stderr,
                )
            self._counts.clear()
            if not self._prefix:
                self.stage.end_step()
            self._in_step = True
            try:
                return function(*args, **kwargs)
            finally:
                self._in_step = False

        return stepping

    def wait(self, kind: str, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls `function` inside a bubble."""
        if self._waiting or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        self._counts[kind] += 1
        self._waiting = True
        self.stage.begin_bubble(f"{self._prefix}{kind}#{self._counts[kind]}")
        try:
            return function(*args, **kwargs)
        finally:
            self.stage.end_bubble()
            self._waiting = False

    def waiting(self, kind: str, function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Result:
            return self.wait(kind, function, *args, **kwargs)

        return marked

    def marks_collectives(self) -> bool:
        # Inside a GPU step they can be many and short, and each mark stalls the stream.
        return not (self._device.startswith("cuda") and self._in_step)

    def marks_host_work(self) -> bool:
        return not self._device.startswith("cpu")


def mark_calls(owner: object, name: str, kind: str, applies: Callable[[Marker], bool]) -> None:
    """Makes each call of a function or method a bubble of the current marker."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def marked(*args: Any, **kwargs: Any) -> Any:
        marker = Marker.current
        is_traced = sys.modules["torch"].compiler.is_compiling()
        if is_traced or marker is None or kwargs.get("async_op") or not applies(marker):
            return original(*args, **kwargs)
        return marker.wait(kind, original, *args, **kwargs)

    setattr(owner, name, marked)


@functools.cache
def mark_other_waits() -> None:
    """Collectives, and what leaves a GPU idle while the host works: checkpoint writes and waits for data."""
    import torch
    from torch.distributed import checkpoint
    from torch.utils.data import dataloader

    mark_calls(torch.distributed.Work, "wait", "collective", Marker.marks_collectives)
    # With NCCL, a blocking collective never calls Work.wait.
    for name in _COLLECTIVES:
        mark_calls(torch.distributed, name, "collective", Marker.marks_collectives)
    for saver in (torch, checkpoint):
        mark_calls(saver, "save", "checkpoint", Marker.marks_host_work)
    mark_calls(dataloader._BaseDataLoaderIter, "__next__", "await-data", Marker.marks_host_work)


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UnsupportedError(f"it has no {name}")
