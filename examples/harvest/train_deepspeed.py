"""Trains a small GPT with DeepSpeed's pipeline engine: torchrun --standalone --nproc-per-node 2 THIS_FILE"""

import argparse
import os
from typing import Any

import gpt
import torch
from millrace import harvest


class Trainer:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        # DeepSpeed chooses its accelerator when it is imported.
        os.environ["DS_ACCELERATOR"] = device.type
        import deepspeed

        # On a CPU it would first compile its shared-memory collectives, which this model does not need.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo")
        stages = torch.distributed.get_world_size() // options.replicas
        model = deepspeed.PipelineModule(
            gpt.layers(options), stages, loss_fn=gpt.loss, partition_method="uniform"
        )
        settings = {
            "train_micro_batch_size_per_gpu": options.micro_batch,
            "gradient_accumulation_steps": gpt.MICRO_BATCHES,
        }
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        self.engine: Any = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        random = torch.Generator().manual_seed(self.engine.grid.get_data_parallel_rank())
        self.batches = iter(lambda: gpt.batch(random, options.micro_batch, options.context), None)

    def step(self) -> float:
        return float(self.engine.train_batch(self.batches))


def main() -> None:
    options = gpt.parser(__doc__).parse_args()
    trainer = Trainer(options, gpt.claim_device())
    if not options.no_harvest:
        harvest.attach(trainer.engine)
    for step in range(options.steps):
        loss = trainer.step()
        if torch.distributed.get_rank() == 0:
            print(f"step {step} loss {loss!r}", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
