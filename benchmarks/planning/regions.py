"""Generated clusters of two or three regions, each with plain layouts planted in it."""

import json
import random
from itertools import pairwise
from pathlib import Path

from benchmarks.planning.cases import run

LAYERS = 80
# Tokens/s through one layer, and the most layers.
DEVICES = {"A100": (30_000, 12), "L4": (8_500, 7), "T4": (6_000, 4), "V100": (14_000, 4), "A10": (17_000, 14)}

Machine = tuple[str, str]  # Its name and device.


def best_chain(machines: list[Machine]) -> dict[str, list[int]]:
    """Each gets one layer, and the others go where they lower the flow least. Empty if there is no room."""
    counts = dict.fromkeys(machines, 1)
    for _ in range(LAYERS - len(machines)):
        with_room = [one for one in machines if counts[one] < DEVICES[one[1]][1]]
        if not with_room:
            return {}
        counts[max(with_room, key=lambda one: DEVICES[one[1]][0] / (counts[one] + 1))] += 1
    ends = [sum(list(counts.values())[:index]) for index in range(len(machines) + 1)]
    return {name: list(layers) for (name, _), layers in zip(machines, pairwise(ends), strict=True)}


def found_over_planted(seed: int, folder: Path) -> float:
    """The planner's flow, over that of a chain in each region or one across the fast links."""
    chance = random.Random(seed)
    regions = [
        [(f"m{region}-{index}", chance.choice(list(DEVICES))) for index in range(chance.randint(9, 15))]
        for region in range(chance.randint(2, 3))
    ]
    listed = [(region, *machine) for region, machines in enumerate(regions) for machine in machines]
    chance.shuffle(listed)
    text = f'network = {{ bandwidth = "{chance.choice([1, 2, 10])}MB/s", latency = "20ms" }}\n'
    text += "".join(
        f'[[machines]]\nname = "{name}"\ndevice = "{device}"\nregion = "r{region}"\n'
        for region, name, device in listed
    )
    fast = [(f"r{region}", f"r{region}") for region in range(len(regions))]
    fast += [(before[-1][0], after[0][0]) for before, after in pairwise(regions)]
    text += "".join(
        f'[[links]]\nbetween = ["{a}", "{b}"]\nbandwidth = "1GB/s"\nlatency = "1ms"\n' for a, b in fast
    )
    cluster, capacities, layout = (folder / f"{seed}.{kind}" for kind in ("toml", "csv", "json"))
    cluster.write_text(text)
    rows = [
        f"{device},{count},{rate / count}\n"
        for device, (rate, most) in DEVICES.items()
        for count in range(1, most + 1)
    ]
    capacities.write_text("machine,layers,tokens_per_s\n" + "".join(rows))

    def flow(*flags: object) -> float:
        plan = run(
            "plan",
            cluster,
            "--model",
            "llama2-70b",
            "--capacities",
            capacities,
            "--objective",
            "flow",
            *flags,
        )
        return float(plan.get("flow_tokens_per_s", 0))

    planted = 0.0
    for chains in ([sum(regions, [])], regions):
        nodes = [
            {"name": name, "layers": held} for chain in chains for name, held in best_chain(chain).items()
        ]
        layout.write_text(json.dumps({"nodes": nodes}))
        planted = max(planted, flow("--from", layout) if nodes else 0)
    return flow("--time-limit", "1s") / planted
