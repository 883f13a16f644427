"""Hooks for Megatron-Core, whose schedules are functions that exchange tensors through a P2PCommunicator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ._marker import Marker, mark_calls, require

MODULE = "megatron.core.pipeline_parallel.schedules"

_SCHEDULES = (
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)
_KINDS = {
    "recv_forward": "await-activation",
    "send_backward_recv_forward": "await-activation",
    "send_forward_recv_forward": "await-activation",
    "recv_backward": "await-gradient",
    "send_forward_recv_backward": "await-gradient",
    "send_backward_recv_backward": "await-gradient",
    "send_forward_backward_recv_forward_backward": "await-gradient",
    "send_forward": "send",
    "send_backward": "send",
}


def hook(schedules: Any, marker_for: Callable[[int, object], Marker]) -> None:
    if hasattr(schedules, "millrace_hooked"):
        return
    require(schedules, "P2PCommunicator", "parallel_state", *_SCHEDULES)
    require(schedules.P2PCommunicator, *_KINDS)
    schedules.millrace_hooked = True
    for name, kind in _KINDS.items():
        mark_calls(schedules.P2PCommunicator, name, kind, lambda _: True)

    def stepping(schedule: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(schedule)
        def step(*, model: Any, **kwargs: Any) -> Any:
            link = kwargs.get("p2p_communicator")
            index = (
                link.current_stage if link else schedules.parallel_state.get_pipeline_model_parallel_rank()
            )
            chunk = model[0] if isinstance(model, list) else model
            marker = marker_for(index, next((weight.device for weight in chunk.parameters()), "cpu"))
            return marker.step(schedule, lambda: "eval-" if kwargs.get("forward_only") else "")(
                model=model, **kwargs
            )

        return step

    for name in _SCHEDULES:
        setattr(schedules, name, stepping(getattr(schedules, name)))
