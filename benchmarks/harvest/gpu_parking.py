"""On a real GPU: bubbles inside a CUDA graph, and a task whose memory goes to the host and back."""

import argparse
import json
import sys
import time

from benchmarks.harvest.host import Host, check_targets, last_json

HELD_BYTES = 1 << 30
ROUNDS, STEPS = 3, 40


def run_task() -> None:
    import torch
    from millrace import harvest

    class Adder(harvest.IterativeTask):
        count = 0

        def init(self) -> None:
            self.held = torch.zeros(HELD_BYTES // 4, device=harvest.device())

        def step(self) -> bool:
            self.count += 1
            if self.held[::4096].add_(1).min().item() != self.count:
                raise RuntimeError("its memory has changed")
            return True

    harvest.run(Adder())


def run_stage(device: str) -> None:
    import torch
    from millrace import harvest

    on_gpu = device != "cpu"
    stage = harvest.Stage(device=device)

    def wait() -> None:
        with stage.bubble("await-gradient"):
            vars(torch.cuda)["_sleep"](10**8) if on_gpu else time.sleep(0.05)

    step = wait
    if on_gpu:
        torch.cuda.set_device(device)
        wait()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            wait()
        step = graph.replay

    def free_bytes() -> int:
        return int(torch.cuda.mem_get_info()[0]) if on_gpu else 0

    def side_steps() -> int:
        return sum(task.steps for task in stage.activity().tasks)

    freed, progress = [], [0]
    for _ in range(ROUNDS):
        for _ in range(50 * STEPS):
            step()
            if on_gpu:
                torch.cuda.synchronize()
            if side_steps() > progress[-1] + STEPS:
                break
        progress.append(side_steps())
        before = free_bytes()
        with harvest.suspend():
            freed.append(free_bytes() - before)
    print(json.dumps({"freed": freed, "progress": progress}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    options = parser.parse_known_args()[0]
    if options.role:
        run_task() if options.role == "task" else run_stage(options.device)
        return 0
    command = [sys.executable, __file__, f"--device={options.device}"]
    with Host() as host:
        number = host.submit(*command, "--role=task")
        seen = last_json(host.spawn(*command, "--role=stage"))
        task = host.task(number)
    print(seen, task["reason"])
    targets = {
        "the task steps in every round": seen["progress"] == sorted(set(seen["progress"])),
        "it is one process throughout, with its memory intact": task["runs"] == 1 and task["result"] is None,
    }
    if options.device != "cpu":
        targets["each suspension frees its GPU memory"] = min(seen["freed"]) >= HELD_BYTES
    return check_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
