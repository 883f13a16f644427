"""The one line that a training script adds."""

from __future__ import annotations

import os
import re
import sys
import warnings
from typing import Any

from . import _deepspeed, _megatron, _pipelining
from ._marker import Marker, UnsupportedError, mark_other_waits
from ._stage import Stage, script_name

# The hooks use private names. They are tested on the last of these, and older ones wait in other ways.
_LEAST_TORCH, _TESTED_TORCH = (2, 8), (2, 14)

# Trainers of one process that use one device are one stage.
_markers: dict[str, tuple[Marker, int]] = {}


def attach(trainer: object, **options: Any) -> Stage | None:
    """Offers the waits of a torch.distributed.pipelining schedule or a DeepSpeed PipelineEngine.

    For Megatron-Core, pass its `schedules` module before asking it for a schedule. That returns None.

    Call it on every rank. `options` are those of `Stage`. If the trainer cannot be hooked, it warns once
    and returns None, and training goes on without side tasks.
    """
    what = type(trainer).__name__
    try:
        if getattr(trainer, "__name__", None) == _megatron.MODULE:
            what = "Megatron-Core"
            _check_torch()
            _megatron.hook(trainer, lambda index, device: _marker_for(index, device, options))
            return None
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
        _check_torch()
        marker = _marker_for(index, device, options)
        earlier = _markers[str(device)][1]
        hook(trainer, marker, f"trainer{earlier + 1}-" if earlier else "")
        _markers[str(device)] = (marker, earlier + 1)
        vars(trainer)["millrace_stage"] = marker.stage
        return marker.stage
    except Exception as error:
        give_up(what, error)
        return None


def give_up(what: str, error: Exception) -> None:
    _warn(f"millrace: cannot harvest this {what}: {error}. Training goes on without side tasks.")


def _check_torch() -> None:
    version = str(sys.modules["torch"].__version__)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < _LEAST_TORCH:
        raise UnsupportedError("it needs PyTorch {}.{} or later, not {}".format(*_LEAST_TORCH, version))
    if release > _TESTED_TORCH:
        _warn(
            f"millrace: PyTorch {version} is newer than any that was tested; check `millrace harvest report`."
        )


def _marker_for(index: int, device: object, options: dict[str, Any]) -> Marker:
    if str(device) not in _markers:
        _markers[str(device)] = (_make_marker(index, device, options), 0)
        mark_other_waits()
    return _markers[str(device)][0]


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
    chosen = defaults | options
    return Marker(Stage(**chosen), str(chosen["device"]))


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:  # Under `-W error`.
        print(message, file=sys.stderr)
