"""Run by torchrun: trains with each named trainer, alone and then harvested, and prints the losses."""

import json
import os
import sys
import time

import torch
import train_deepspeed
import train_pipelining
from millrace import harvest
from torch import distributed

LEAST_STEPS = 12


def make(name):
    flags = [
        "--width=32",
        "--context=16",
        "--micro-batch=2",
        f"--replicas={distributed.get_world_size() // 2}",
    ]
    options = train_pipelining.parser().parse_args(
        flags + ([] if name == "deepspeed" else [f"--schedule={name}"])
    )
    return (train_deepspeed if name == "deepspeed" else train_pipelining).Trainer(
        options, torch.device("cpu")
    )


def on_any_rank(flag):
    flags = torch.tensor(int(flag))
    distributed.all_reduce(flags)
    return flags.item() > 0


def gather(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def compare(names):
    """Each harvested run goes on until side work has been done in the trainer's own waits."""
    alone = {name: make(name) for name in names}
    alone = {name: [trainer.step() for _ in range(LEAST_STEPS)] for name, trainer in alone.items()}
    results = {}
    for name in names:
        trainer = make(name)
        stage = harvest.attach(trainer.engine if name == "deepspeed" else trainer.schedule)
        losses, harvested_s = [], 0
        while len(losses) < LEAST_STEPS or not on_any_rank(harvested_s > 0):
            before_s = stage.activity().harvested_s
            losses.append(trainer.step())
            harvested_s += stage.activity().harvested_s - before_s
            assert len(losses) < 5000
        results[name] = {"alone": gather(alone[name]), "harvested": gather(losses[:LEAST_STEPS])}
    return results


def endure(finish_file):
    """Trains until the test has done its worst, and then as long again with no stage."""
    trainer = make("1f1b")
    stage = harvest.attach(trainer.schedule)
    losses = []
    while not on_any_rank(os.path.exists(finish_file)):
        with stage.bubble("await-data"):
            time.sleep(0.1)
        losses.append(trainer.step())
    stage.close()
    trainer = make("1f1b")
    return {"harvested": gather(losses), "alone": gather([trainer.step() for _ in losses])}


def unedited(script):
    trainer = make("deepspeed" if "deepspeed" in script else "1f1b")
    return {"losses": gather([trainer.step() for _ in range(100)])}


def stalls(folder):
    trainer = make("1f1b")
    harvest.attach(trainer.schedule, device=f"emulated:{distributed.get_rank()}")
    for batch in torch.utils.data.DataLoader(range(20)):
        trainer.step()
        distributed.barrier()
        torch.save(batch, f"{folder}/{distributed.get_rank()}.pt")
    return {}


train_pipelining.join()
scene = {"endure": endure, "unedited": unedited, "stalls": stalls}.get(sys.argv[1])
outcome = scene(sys.argv[2]) if scene else compare(sys.argv[1:])
if distributed.get_rank() == 0:
    print(json.dumps(outcome))
distributed.destroy_process_group()
