"""Names a trainer's waits by their place in its step, so that each recurs under one label."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from ._stage import Stage

Result = TypeVar("Result")


class UnsupportedError(Exception):
    """The framework lacks something that the hooks rely on."""


class Marker:
    """Marks the waits of the thread that runs the steps. Waits inside a marked wait are part of it."""

    # The marker whose trainer took a step most recently.
    current: Marker | None = None

    def __init__(self, stage: Stage, on_cuda: bool) -> None:
        self.stage = stage
        self._on_cuda = on_cuda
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
        return not (self._on_cuda and self._in_step)


@functools.cache
def mark_collectives() -> None:
    """Makes every other wait of torch.distributed a bubble too, such as a barrier or an all-reduce."""
    from torch.distributed import Work

    original = Work.wait

    def wait(*args: Any, **kwargs: Any) -> Any:
        marker = Marker.current
        if marker is None or not marker.marks_collectives():
            return original(*args, **kwargs)
        return marker.wait("collective", original, *args, **kwargs)

    Work.wait = wait  # type: ignore[method-assign]


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UnsupportedError(f"it has no {name}")
