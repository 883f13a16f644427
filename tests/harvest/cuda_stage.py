"""A trainer on the fake GPU, whose host runs ahead of its stream. With "probe", it checks marks and exits."""

import ctypes
import json
import sys
import time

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
    print(json.dumps(seen))


with harvest.Stage(device="cuda:0", memory_bytes=10**9 if "lend" in sys.argv else 0) as stage:
    stage.use_stream(lambda: 0)
    if sys.argv[1:] == ["probe"]:
        probe(stage)
    else:
        for _ in range(10_000):
            step(stage, 0.02, 0.08)
            driver.cuCtxSynchronize()
            time.sleep(0.001)
