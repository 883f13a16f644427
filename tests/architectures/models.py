"""The random models of llama.cpp's own tests, and how far from llama.cpp their logits may be."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parents[2] / "build" / "cmake" / "tests" / "architectures"

KINDS = {
    "dense": "llama-dense",
    "experts": "qwen3moe-moe",
    "MLA": "deepseek2-moe",
    "window": "gpt-oss-moe",
    "delta-net": "qwen35moe-moe",
    "Mamba": "nemotron_h-dense",
    "hyper-connections": "deepseek4-moe",
    "shared-KV": "gemma4-dense",
}
# Every architecture that a group can hold, with enough heads for one.
GROUP_KINDS = {kind: f"{KINDS[kind]}+heads" for kind in ("dense", "experts", "MLA", "window", "delta-net")}
DIVISIBLE = [
    *GROUP_KINDS.values(),
    *(
        f"{name}-dense+heads"
        for name in ("gemma3", "granite", "mistral3", "phi3", "qwen2", "qwen3", "qwen35", "smollm3")
    ),
    *(f"{name}-moe+heads" for name in ("glm4moe", "llama", "qwen3next")),
]
WITH_MTP = [
    f"{name}+mtp"
    for name in ("qwen35moe-moe", "qwen35-dense", "qwen3next-moe", "deepseek2-moe", "glm4moe-moe")
]
GROUP_TOLERANCE = 2e-5  # In F32, a group differs only in the order of some additions.
# Of our kernels. The most comes from ggml's GELU, which looks its values up in a table of 16-bit floats.
TOLERANCE = 2e-3
GEMMA3N_TOLERANCE = 2e-2  # Its test model has 44 such look-ups, one after another.


def write_models(folder: Path, names: Iterable[str] = (), tools: Path = TOOLS) -> None:
    """All of them, if none is named."""
    subprocess.run([tools / "write_models", folder, *names], check=True)


def write_model(folder: Path, name: str, tools: Path = TOOLS, quantized: bool = False) -> Path:
    write_models(folder, ["--quantized"] * quantized + [name], tools)
    return folder / f"{name}.gguf"


def compare_cuts(
    gguf: Path, device: str = "cpu", tools: Path = TOOLS, groups_against: Path | None = None
) -> dict[str, Any]:
    """Raises RuntimeError with the program's message if it fails."""
    command: list[str | Path] = [
        tools / "compare_cuts",
        gguf,
        device,
        *([groups_against] if groups_against else []),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip() or f"status {done.returncode}")
    return dict(json.loads(done.stdout))


def worst(result: dict[str, Any], kernels: str) -> float:
    return float(max(errors[kernels] for errors in result["cuts"].values()))


def faults(result: dict[str, Any], its_limit: float = 0, our_limit: float = TOLERANCE) -> list[str]:
    """The control is llama.cpp's own answer to another prompt, which must be far outside the limit."""
    if result["architecture"] == "gemma3n":
        our_limit = max(our_limit, GEMMA3N_TOLERANCE)
    found = [
        f"with {kernels} the error is {worst(result, kernels):.1e}"
        for kernels, limit in (("its kernels", its_limit), ("our kernels", our_limit))
        if worst(result, kernels) > limit
    ]
    if (error := result["our kernels with F16 KV"]) > max(our_limit, 2 * result["rounding"]):
        found.append(f"with our kernels and F16 KV the error is {error:.1e}")
    # Grok's attention cannot be fused, and so adds up its cells in whatever order they lie.
    if (error := result["restoring"]) > max(its_limit, 1e-6 if result["architecture"] == "grok" else 0):
        found.append(f"after a restore under another split the error is {error:.1e}")
    if (error := result["restoring with other kernels"]) > our_limit:
        found.append(f"after a restore with other kernels the error is {error:.1e}")
    return found + (["the logits hardly depend on the caches"] if result["control"] < 10 * our_limit else [])
