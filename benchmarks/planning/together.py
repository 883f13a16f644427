"""Two models planned together, beside every split of the same machines by type."""

from itertools import combinations
from pathlib import Path
from typing import Any

from benchmarks.planning.cases import AS_HELIX, run, two_at_a_time

# Machines by device; two models and the ratio of their demands; the weights' type.
CASES = {
    "Helix's 24 GPUs": ({"A100": 4, "L4": 8, "T4": 12}, {"llama2-70b": 1, "llama1-30b": 1}, "f16"),
    "The same, three to one": ({"A100": 4, "L4": 8, "T4": 12}, {"llama2-70b": 3, "llama1-30b": 1}, "f16"),
    "The same, one to three": ({"A100": 4, "L4": 8, "T4": 12}, {"llama2-70b": 1, "llama1-30b": 3}, "f16"),
    "A lab": (
        {"RTX 4090": 3, "RTX 3090": 3, "DGX Spark": 2},
        {"qwen3-235b-a22b": 1, "qwen3-32b": 2},
        "q4_k_m",
    ),
}


def multiples(name: str, folder: Path) -> tuple[float, float]:
    """The multiple of both demands that is served together, and by the best split."""
    machines, demands, quantize = CASES[name]

    def plan(devices: tuple[str, ...], *flags: object) -> dict[str, Any]:
        cluster = folder / ("-".join([*devices, str(flags[1])]) + ".toml")
        entries = "".join(
            f'[[machines]]\ndevice = "{device}"\ncount = {machines[device]}\n' for device in devices
        )
        cluster.write_text(f'network = {{ bandwidth = "10Gbit/s", latency = "1ms" }}\n{entries}')
        return run("plan", cluster, "--quantize", quantize, "--context", 2048, *AS_HELIX, *flags)

    def multiple(found: dict[str, Any], model: str) -> float:
        return float(found["predicted"]["decode_tokens_per_s"]) / demands[model] if found else 0

    def split(own: tuple[str, ...]) -> float:
        parts = zip((own, tuple(device for device in machines if device not in own)), demands, strict=True)
        return min(multiple(plan(devices, "--model", model), model) for devices, model in parts)

    both = [word for model in demands for word in ("--model", model)]
    plans = plan(
        tuple(machines), *both, "--demand", ",".join(map(str, demands.values())), "--time-limit", "20s"
    )["plans"]
    splits = [own for count in range(1, len(machines)) for own in combinations(machines, count)]
    return min(map(multiple, plans, demands)), max(two_at_a_time(split, splits))
