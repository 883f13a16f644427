"""Attaches each pipeline that a process makes, by hooking its framework when that is imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _attach, _megatron


def _attach_at_first_call(owner: type, name: str) -> None:
    """By then the trainer is whole, and a script that attaches by itself has done so with its own options."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(trainer, "millrace_stage"):
            trainer.millrace_stage = None
            _attach.attach(trainer)
        return original(trainer, *args, **kwargs)

    setattr(owner, name, method)


def _hook_pipelining(module: ModuleType) -> None:
    for owner in list(vars(module).values()):
        if isinstance(owner, type) and issubclass(owner, module._PipelineSchedule) and "step" in vars(owner):
            _attach_at_first_call(owner, "step")


_HOOKS: dict[str, Callable[[ModuleType], object]] = {
    "torch.distributed.pipelining.schedules": _hook_pipelining,
    "deepspeed.runtime.pipe.engine": lambda module: _attach_at_first_call(
        module.PipelineEngine, "train_batch"
    ),
    _megatron.MODULE: _attach.attach,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        hook = _HOOKS.pop(name, None)
        if hook is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _HOOKS[name] = hook
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            try:
                hook(module)
            except Exception as error:
                _attach.give_up(name, error)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
