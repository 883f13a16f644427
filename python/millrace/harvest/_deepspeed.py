"""Hooks for DeepSpeed's PipelineEngine, which dispatches its instructions through a table."""

from __future__ import annotations

from typing import Any

from ._marker import Marker, UnsupportedError, require

_KINDS = {
    "RecvActivation": "await-activation",
    "RecvGrad": "await-gradient",
    "SendActivation": "send",
    "SendGrad": "send",
    "ReduceTiedGrads": "collective",
}


def locate(engine: Any, /) -> tuple[int, Any]:
    require(
        engine, "_INSTRUCTION_MAP", "_aggregate_total_loss", "train_batch", "eval_batch", "stage_id", "device"
    )
    if not _KINDS.keys() <= {instruction.__name__ for instruction in engine._INSTRUCTION_MAP}:
        raise UnsupportedError("its instructions have other names")
    return engine.stage_id, engine.device


def hook(engine: Any, marker: Marker, prefix: str, /) -> None:
    # A copy on the instance: the class's table holds plain functions, so overriding a method does nothing.
    engine._INSTRUCTION_MAP = {
        instruction: marker.waiting(_KINDS[instruction.__name__], function)
        if instruction.__name__ in _KINDS
        else function
        for instruction, function in engine._INSTRUCTION_MAP.items()
    }
    # Its broadcast is where a stage waits for the earlier ones to drain.
    engine._aggregate_total_loss = marker.waiting("drain", engine._aggregate_total_loss)
    engine.train_batch = marker.step(engine.train_batch, lambda: prefix)
    engine.eval_batch = marker.step(engine.eval_batch, lambda: f"{prefix}eval-")
