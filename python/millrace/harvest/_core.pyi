from collections.abc import Callable
from contextlib import AbstractContextManager

class SideTaskStatus:
    @property
    def name(self) -> str: ...
    @property
    def state(self) -> str: ...
    @property
    def steps(self) -> int: ...

class StageActivity:
    @property
    def connected(self) -> bool: ...
    @property
    def bubble_s(self) -> float: ...
    @property
    def harvested_s(self) -> float: ...
    @property
    def tasks(self) -> list[SideTaskStatus]: ...

class Stage:
    def __init__(
        self,
        index: int,
        device: str,
        job: str,
        memory_bytes: int,
        slowdown_budget: float,
        latency_budget_s: float,
        stage_count: int,
        /,
    ) -> None: ...
    def bubble(self, label: str, seconds: float | None = None) -> AbstractContextManager[None, None]:
        """Marks a wait: `with stage.bubble("await-gradient"): ...`.

        Its length is learned from earlier bubbles with the same label, unless `seconds` gives it;
        `math.inf` is for a wait with no end in sight.
        """

    def begin_bubble(self, label: str, seconds: float | None = None) -> None:
        """The first half of `bubble`, for a wait that begins and ends in different places."""

    def end_bubble(self) -> None: ...
    def end_step(self) -> None:
        """Optional: marks the end of a training step, so that the report can compare step times."""

    def use_stream(self, current: Callable[[], int], /) -> None:
        """Marks each bubble in the order of the CUstream that `current` returns. PyTorch's is the default."""

    def activity(self) -> StageActivity:
        """Totals since the stage was made, and its side tasks."""

    def close(self) -> None:
        """Sends this stage's side tasks back to the queue. Later marks do nothing."""

    def _suspend(self, timeout_s: float, /) -> bool: ...
    def _resume(self) -> None: ...

def run(hooks: object, /) -> bool: ...
