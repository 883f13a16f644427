"""A Megatron-Core pipeline on two CPU ranks, alone and under `millrace harvest run`.

Megatron asks for CUDA tensors by name, so the ranks have them made on the CPU. They know nothing of Millrace.
"""

import json
import os
import sys
from typing import Any

from benchmarks.harvest.unedited import compare_losses

WIDTH, STEPS = 256, 150


def train() -> None:
    import torch
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "device"})

    class Stage(torch.nn.Sequential):
        config = TransformerConfig(
            num_layers=2,
            hidden_size=WIDTH,
            num_attention_heads=1,
            pipeline_model_parallel_size=2,
            pipeline_dtype=torch.float32,
            batch_p2p_comm=False,
        )
        model_type = None

        def set_input_tensor(self, tensors: Any) -> None:
            self.received = tensors[0]

    def forward(batches: Any, model: Any) -> Any:
        output = model(next(batches) if model.received is None else model.received)
        return output, lambda output: ((loss := output.square().mean()), {"loss": loss.item()})

    vars(torch.cuda)["current_device"] = lambda: "cpu"
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    torch.manual_seed(torch.distributed.get_rank())
    model = Stage(torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU(), torch.nn.Linear(4 * WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        with OnCpu():
            losses += get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(torch.randn(4, 64, 2, WIDTH)),
                model=model,
                num_microbatches=4,
                seq_length=64,
                micro_batch_size=2,
            )
        optimizer.step()
    if losses:
        print(json.dumps({"losses": [one["loss"] for one in losses]}))


if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        sys.exit(compare_losses("benchmarks.harvest.megatron_core"))
