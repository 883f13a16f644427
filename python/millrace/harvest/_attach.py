"""The one line that a training script adds."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from . import _deepspeed, _pipelining
from ._marker import Marker, UnsupportedError, mark_collectives
from ._stage import Stage, script_name

# Trainers of one process that use one device are one stage.
_markers: dict[str, tuple[Marker, int]] = {}


def attach(trainer: object, **options: Any) -> Stage | None:
    """Offers the waits of a torch.distributed.pipelining schedule or a DeepSpeed PipelineEngine.

    Call it on every rank. `options` are those of `Stage`. If the trainer cannot be hooked, it warns once
    and returns None, and training goes on without side tasks.
    """
    what = type(trainer).__name__
    try:
        lineage = {(base.__module__.partition(".")[0], base.__name__) for base in type(trainer).__mro__}
        if ("torch", "_PipelineSchedule") in lineage:
            package, locate, hook = "torch", _pipelining.locate, _pipelining.hook
        elif ("deepspeed", "PipelineEngine") in lineage:
            package, locate, hook = "deepspeed", _deepspeed.locate, _deepspeed.hook
        else:
            raise UnsupportedError(
                "it is neither a pipeline schedule nor a PipelineEngine; use harvest.Stage"
            )
        what += f" of {package} {sys.modules[package].__version__}"
        attached: Stage | None = getattr(trainer, "millrace_stage", None)
        if attached is not None:
            return attached
        index, device = locate(trainer)
        marker, earlier = _markers.get(str(device)) or (_make_marker(index, device, options), 0)
        mark_collectives()
        hook(trainer, marker, f"trainer{earlier + 1}-" if earlier else "")
        _markers[str(device)] = (marker, earlier + 1)
        vars(trainer)["millrace_stage"] = marker.stage
        return marker.stage
    except Exception as error:
        _warn(f"millrace: cannot harvest this {what}: {error}. Training goes on without side tasks.")
        return None


def _make_marker(index: int, device: object, options: dict[str, Any]) -> Marker:
    from torch import distributed

    # The port tells apart jobs that run one script at the same time.
    port = os.environ.get("MASTER_PORT")
    defaults: dict[str, Any] = {
        "index": index,
        "device": device,
        "job": script_name() + (f":{port}" if port else ""),
        "stage_count": distributed.get_world_size(),
    }
    return Marker(Stage(**(defaults | options)), on_cuda=str(device).startswith("cuda"))


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:  # Under `-W error`.
        print(message, file=sys.stderr)
