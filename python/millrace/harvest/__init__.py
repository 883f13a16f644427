"""Runs side tasks in the bubbles of a pipeline. `millrace harvest start` must be running on the same host."""

from ._attach import attach
from ._core import SideTaskStatus, StageActivity
from ._stage import Stage, suspend
from ._task import IterativeTask, device, run

__all__ = ["IterativeTask", "SideTaskStatus", "Stage", "StageActivity", "attach", "device", "run", "suspend"]
