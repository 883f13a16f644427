"""Hooks for torch.distributed.pipelining, whose schedules all block in `schedules._wait_batch_p2p`."""

from __future__ import annotations

import functools
from typing import Any

from ._marker import Marker, require


class _Exchange(list[Any]):
    """The pending sends and receives of one exchange, and what it brings."""

    kind = "send"


def _stages(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def locate(schedule: Any, /) -> tuple[int, Any]:
    """The index and device of the schedule's rank. With interleaving, its stages share both."""
    from torch.distributed.pipelining import schedules

    require(schedules, "_batch_p2p", "_wait_batch_p2p")
    require(schedule, "step", "_has_backward")
    stage = _stages(schedule)[0]
    require(stage, "group_rank", "device", "get_bwd_recv_ops")
    return stage.group_rank, stage.device


def hook(schedule: Any, marker: Marker, prefix: str, /) -> None:
    _hook_exchanges()
    for stage in _stages(schedule):
        stage.get_bwd_recv_ops = _tagging_gradients(stage.get_bwd_recv_ops)
    schedule.step = marker.step(schedule.step, lambda: prefix if schedule._has_backward else f"{prefix}eval-")


def _tagging_gradients(get_operations: Any) -> Any:
    def tagged(*args: Any, **kwargs: Any) -> Any:
        operations = get_operations(*args, **kwargs)
        for operation in operations:
            operation.millrace_gradient = True
        return operations

    return tagged


@functools.cache
def _hook_exchanges() -> None:
    from torch.distributed import irecv
    from torch.distributed.pipelining import schedules

    module: Any = schedules
    post, wait = module._batch_p2p, module._wait_batch_p2p

    def post_tagged(operations: Any, *args: Any, **kwargs: Any) -> _Exchange:
        exchange = _Exchange(post(operations, *args, **kwargs))
        if any(hasattr(operation, "millrace_gradient") for operation in operations):
            exchange.kind = "await-gradient"
        elif any(operation.op is irecv for operation in operations):
            exchange.kind = "await-activation"
        return exchange

    def wait_marked(works: Any, *args: Any, **kwargs: Any) -> Any:
        marker = Marker.current
        if marker is None or not works:
            return wait(works, *args, **kwargs)
        return marker.wait(getattr(works, "kind", "send"), wait, works, *args, **kwargs)

    module._batch_p2p, module._wait_batch_p2p = post_tagged, wait_marked
