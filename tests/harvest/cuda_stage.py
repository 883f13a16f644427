"""A trainer on the fake GPU, whose host runs ahead of its stream.

Given the name of one of its functions, it runs that and prints the result.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

from millrace import harvest

driver = ctypes.CDLL("libcuda.so.1")


def kernel(seconds):
    driver.fake_kernel(ctypes.c_double(seconds))


def step(stage, compute_s, wait_s):
    kernel(compute_s)
    with stage.bubble("await-gradient"):
        kernel(wait_s)  # As NCCL waits: on the stream, while the host goes on.


def probe(stage):
    seen = {}
    step(stage, 0.5, 0.1)
    seen["while_the_stream_computes"] = stage.activity().bubble_s
    driver.cuCtxSynchronize()
    seen["after_the_stream"] = stage.activity().bubble_s
    driver.fake_capture(1)
    step(stage, 0, 0.01)
    driver.fake_capture(0)
    driver.cuCtxSynchronize()
    seen["after_a_capture"] = stage.activity().bubble_s
    for _ in range(3):
        driver.fake_replay()
    driver.cuCtxSynchronize()
    seen["after_three_replays"] = stage.activity().bubble_s
    driver.fake_fault()
    for _ in range(3):
        step(stage, 0, 0)
    return seen


def await_side_work(stage):
    before = sum(task.steps for task in stage.activity().tasks)
    for _ in range(2000):
        step(stage, 0.01, 0.05)
        driver.cuCtxSynchronize()
        if sum(task.steps for task in stage.activity().tasks) > before + 1:
            return
    raise TimeoutError("no side task ran")


def holders():
    return [path.name for path in Path(os.environ["FAKE_GPU"]).iterdir() if path.name != "total"]


def suspensions(stage):
    """Who holds memory after each suspend(): a plain one, a hurried one, and one during a restore."""
    seen = {}
    await_side_work(stage)
    try:
        with harvest.suspend(1):
            seen["hurried"] = holders()
    except TimeoutError:
        seen["hurried"] = "raised"
    with harvest.suspend():
        seen["plain"] = holders()
    step(stage, 0.5, 1)
    driver.cuCtxSynchronize()
    with harvest.suspend():
        time.sleep(float(os.environ["FAKE_CHECKPOINT_S"]))
        seen["during_a_restore"] = holders()
    return seen


def transfers(stage, steps=150):
    """Most of each bubble is a copy, which needs the GPU."""
    driver.fake_lost_s.restype = ctypes.c_double
    start_s = time.monotonic()
    for _ in range(int(steps)):
        kernel(0.02)
        with stage.bubble("await-gradient"):
            driver.fake_receive(ctypes.c_double(0.02), ctypes.c_double(0.04))
        driver.cuCtxSynchronize()
    side_steps = sum(task.steps for task in stage.activity().tasks)
    return {"seconds": time.monotonic() - start_s, "lost_s": driver.fake_lost_s(), "side_steps": side_steps}


def marks(stage):
    time.sleep(0.5)
    for _ in range(10):
        step(stage, 0, 0)
    return driver.fake_host_functions()


with harvest.Stage(device="cuda:0", memory_bytes=10**9 if "lend" in sys.argv else 0) as stage:
    stage.use_stream(lambda: 0)
    if sys.argv[1:] and sys.argv[1] != "lend":
        print(json.dumps(globals()[sys.argv[1]](stage, *sys.argv[2:])))
    else:
        for _ in range(10_000):
            step(stage, 0.02, 0.08)
            driver.cuCtxSynchronize()
            time.sleep(0.001)
