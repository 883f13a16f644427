"""Trains a small GPT with torch.distributed.pipelining: torchrun --standalone --nproc-per-node 2 THIS_FILE"""

import argparse
from typing import Any

import gpt
import torch
from millrace import harvest
from torch import distributed, nn
from torch.distributed import pipelining

# Each schedule's class, and how it spreads stages over the ranks.
SCHEDULES = {
    "gpipe": ("ScheduleGPipe", "one"),
    "1f1b": ("Schedule1F1B", "one"),
    "interleaved": ("ScheduleInterleaved1F1B", "loop"),
    "looped-bfs": ("ScheduleLoopedBFS", "loop"),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", "loop"),
    "zero-bubble-v": ("ScheduleZBVZeroBubble", "v"),
    "dualpipe-v": ("ScheduleDualPipeV", "v"),
}


class Trainer:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        ranks = distributed.get_world_size() // options.replicas
        mesh = distributed.device_mesh.init_device_mesh(device.type, (ranks, options.replicas))
        pipeline, self.replicas = mesh.get_group(0), mesh.get_group(1)
        rank = pipeline.rank()
        name, spread = SCHEDULES[options.schedule]
        mine = {"one": [rank], "loop": [rank, ranks + rank], "v": [rank, 2 * ranks - 1 - rank]}[spread]
        count = ranks * len(mine)
        if options.layers < count:
            raise SystemExit(f"error: {count} stages need --layers {count} or more")
        layers = gpt.layers(options)
        parts = [
            nn.Sequential(*layers[at * len(layers) // count : (at + 1) * len(layers) // count]) for at in mine
        ]
        self.parameters = list(nn.ModuleList(parts).to(device).parameters())
        stages = [
            pipelining.PipelineStage(part, at, count, device, group=pipeline)
            for part, at in zip(parts, mine, strict=True)
        ]
        self.schedule: Any = getattr(pipelining, name)(
            stages[0] if spread == "one" else stages, gpt.MICRO_BATCHES, gpt.loss
        )
        self.first, self.last = 0 in mine, count - 1 in mine
        self.optimizer = torch.optim.Adam(self.parameters, lr=1e-3)
        self.random = torch.Generator().manual_seed(self.replicas.rank())

    def step(self) -> float | None:
        """Returns the loss on the rank that holds the last stage."""
        tokens, targets = gpt.batch(
            self.random, gpt.MICRO_BATCHES * self.options.micro_batch, self.options.context
        )
        losses: list[torch.Tensor] = []
        inputs = [tokens.to(self.device)] if self.first else []
        self.optimizer.zero_grad()
        self.schedule.step(*inputs, target=targets.to(self.device) if self.last else None, losses=losses)
        if self.options.replicas > 1:
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total, group=self.replicas)
            for gradient, part in zip(
                gradients, total.split_with_sizes([one.numel() for one in gradients]), strict=True
            ):
                gradient.copy_(part.view_as(gradient) / self.options.replicas)
        self.optimizer.step()
        return torch.stack(losses).mean().item() if self.last else None


def parser() -> argparse.ArgumentParser:
    flags = gpt.parser(__doc__)
    flags.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    return flags


def join() -> torch.device:
    device = gpt.claim_device()
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def main() -> None:
    options = parser().parse_args()
    trainer = Trainer(options, join())
    if not options.no_harvest:
        harvest.attach(trainer.schedule)
    for step in range(options.steps):
        loss = trainer.step()
        if loss is not None and trainer.replicas.rank() == 0:
            print(f"step {step} loss {loss!r}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
