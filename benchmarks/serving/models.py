"""Models in the shapes and formats that people run, and the least work that each needs."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from benchmarks.serving.rig import BUILD, TOOLS, Rig
from tests.serving.cluster import import_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# llama-quantize gives half of these matrices six bits.
Q4_K_M = (r"^output\.=q6_K", r"[13579]\.(attn_v|ffn_down)=q6_K", "=q4_K")
MIXED = (r"^output\.|[13579]\.ffn_down_exps|attn_qkv|attn_v=q6_K", "(gate|up)_exps=iq4_xs", "=q5_K")
# The built-in shape, how many of its layers, and their types.
RANDOM_MODELS: dict[str, tuple[str, int, Sequence[str]]] = {
    "dense": ("llama3.1-8b", 4, Q4_K_M),
    "experts": ("qwen3-30b-a3b", 6, Q4_K_M),
    "mxfp4": ("gpt-oss-20b", 4, ["_exps=mxfp4"]),
    "hybrid": ("qwen3.5-35b-a3b", 4, MIXED),
}
NAMES = ["real", *RANDOM_MODELS]


@dataclass
class Work:
    """The least that one batch needs."""

    bytes_read: float
    byte_products: float
    float_products: float


@dataclass
class Model:
    name: str
    path: Path

    def __post_init__(self) -> None:
        # Parsing takes seconds, so it must not be left until a load is being timed.
        self.reader = gguf.GGUFReader(self.path)
        self.vocabulary = len(self.reader.fields["tokenizer.ggml.tokens"].data)

    def key(self, name: str) -> int:
        fields = self.reader.fields
        field = fields.get(f"{fields['general.architecture'].contents()}.{name}")
        return int(field.contents()) if field else 0

    def expert_chances(self) -> np.ndarray:
        """How often the first router chooses each expert."""
        router = next(t.data for t in self.reader.tensors if t.name.endswith("ffn_gate_inp.weight"))
        scores = np.random.default_rng(0).normal(size=(4096, router.shape[1])) @ router.T
        chosen = np.argsort(-scores)[:, : self.key("expert_used_count")]
        return np.bincount(chosen.ravel(), minlength=len(router)) / len(scores)

    def work(self, sequences: int, tokens: int, depth: int) -> Work:
        """For a batch with `tokens` of each sequence, and logits for its last."""
        rows = sequences * tokens
        tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        chances = self.expert_chances() if self.key("expert_count") else np.ones(1)
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        work = Work(head.n_bytes, head.n_elements * sequences, 0)
        for name, tensor in tensors.items():
            if not name.startswith("blk.") or not name.endswith(".weight") or len(tensor.shape) == 1:
                continue
            layer = int(name.split(".")[1])
            shares = chances if "_exps" in name else np.ones(1)
            # After the last attention, only the tokens with logits are computed.
            needed = sequences if layer + 1 == self.key("block_count") and ".ffn_" in name else rows
            work.bytes_read += tensor.n_bytes * np.mean(1 - (1 - shares) ** needed)
            work.byte_products += tensor.n_elements * shares.mean() * needed
            window = self.key("attention.sliding_window") if layer % 2 == 0 else 0
            seen = min(depth + tokens / 2, window or np.inf)
            if name.endswith("attn_k.weight"):
                work.bytes_read += 2 * 2 * int(tensor.shape[1]) * seen * sequences
            if name.endswith("attn_output.weight"):
                work.float_products += 2 * int(tensor.shape[0]) * seen * rows
        return work


def model_named(rig: Rig, name: str) -> Model:
    """Makes its file on first use."""
    path = BUILD / "bench" / f"{name}.gguf"
    if path.exists():
        return Model(name, path)
    unfinished = path.with_suffix(".unfinished")
    command: list[object]
    if name == "real":
        command = [rig.llama_cpp / "llama-quantize", import_model(REAL_MODEL, "f16"), unfinished, "Q4_K_M"]
    else:
        shape, layers, types = RANDOM_MODELS[name]
        command = [TOOLS / "random_model", shape, unfinished, "q8_0", layers, *types]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return Model(name, unfinished.rename(path))
