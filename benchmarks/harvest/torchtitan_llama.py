"""torchtitan's trainer with its debug Llama on two CPU ranks, alone and under `millrace harvest run`.

torchtitan expects an accelerator. So the CPU is given the calls that it makes to report on one, and plain
attention stands in for FlexAttention, which has no backward pass there.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

from benchmarks.harvest.unedited import compare_losses

STEPS = 30


def use_cpu() -> None:
    import torch

    vars(torch._utils)["_get_available_device_type"] = lambda: "cpu"
    vars(torch.cpu).update(
        current_device=lambda: 0,
        empty_cache=lambda: None,
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
    )


def write_corpus(folder: Path) -> None:
    """Python's language reference, and a tokenizer for it."""
    from tokenizers import ByteLevelBPETokenizer

    (folder / "corpus").mkdir()
    lines = (json.dumps({"text": text}) + "\n" for text in topics.values())
    (folder / "corpus" / "train.jsonl").write_text("".join(lines))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(topics.values(), vocab_size=2000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def train(folder: Path) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    use_cpu()
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    write_corpus(folder)
    config = llama3_debugmodel()
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.dump_folder = config.hf_assets_path = str(folder)
    config.dataloader.dataset_path = str(folder / "corpus")
    config.debug.seed = 1
    config.parallelism.pipeline_parallel_degree = 2
    config.training.disable_cuda_graphs = True  # torchtitan refuses them with a pipeline.
    config.training.local_batch_size, config.training.seq_len, config.training.steps = 4, 64, STEPS
    config.training.mixed_precision_param = "float32"

    trainer = config.build()
    losses = []

    def log(step: int, loss: float, *others: Any, **more: Any) -> None:
        losses.append(loss)

    trainer.metrics_processor.log = log
    trainer.train()
    if trainer.pp_has_last_stage:
        print(json.dumps({"losses": losses}))
    trainer.close()


if __name__ == "__main__":
    if "RANK" in os.environ:
        with tempfile.TemporaryDirectory() as name:
            train(Path(name))
    else:
        sys.exit(compare_losses("benchmarks.harvest.torchtitan_llama"))
