"""Puts processes on the pretend GPU, and reads what they asked of it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

BUILT = (
    Path(__file__).resolve().parents[2] / "build" / "cmake" / "tests" / "pretend_gpu" / "libggml-pretend.so"
)
LIBRARY = Path(os.environ.get("PRETEND_GPU_LIBRARY", BUILT))
DEVICE = "pretend:0"
MOST_DECODE_TOKENS = 8  # Of one sequence in a step: a token and its drafts.


def variables(**settings: object) -> dict[str, str]:
    """The environment for a process that is to see the device. settings.h lists the settings."""
    named = {f"PRETEND_GPU_{name.upper()}": str(value) for name, value in settings.items()}
    return named | {"GGML_BACKEND_PATH": str(LIBRARY)}


@dataclass
class Launch:
    """One graph's run, and what the host asked for since the one before. counts.h describes the fields."""

    how: str
    pairs: int
    needed_pairs: int
    widest: int
    tokens: int
    held_bytes: int
    bytes_to_device: int
    bytes_to_host: int
    blocking_copies: int
    allocations: int
    builds: int
    saved_bytes: int
    host_s: float


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.seen = 0

    def take(self) -> list[Launch]:
        """The launches since the last call."""
        lines = self.path.read_text().splitlines()[self.seen :] if self.path.exists() else []
        self.seen += len(lines)
        return [Launch(**json.loads(line)) for line in lines]


@dataclass
class Totals:
    steps: int
    covered: float  # The pairs that attention covered, as a multiple of those that it needed.
    replayed: float  # The share of the steps.
    decodes_replayed: float | None  # Of those without a prompt, if there were any.
    # The next three are means for a step. KV that goes to the store of conversations is counted apart.
    bytes_to_host: float
    saved_bytes: float
    host_s: float
    allocations: int
    builds: int

    @staticmethod
    def of(launches: Sequence[Launch]) -> "Totals":
        def replayed(some: Sequence[Launch]) -> float:
            return sum(launch.how == "replay" for launch in some) / len(some)

        decodes = [launch for launch in launches if launch.widest <= MOST_DECODE_TOKENS]
        return Totals(
            steps=len(launches),
            covered=sum(launch.pairs for launch in launches)
            / sum(launch.needed_pairs for launch in launches),
            replayed=replayed(launches),
            decodes_replayed=replayed(decodes) if decodes else None,
            bytes_to_host=sum(launch.bytes_to_host - launch.saved_bytes for launch in launches)
            / len(launches),
            saved_bytes=sum(launch.saved_bytes for launch in launches) / len(launches),
            host_s=sum(launch.host_s for launch in launches) / len(launches),
            allocations=sum(launch.allocations for launch in launches),
            builds=sum(launch.builds for launch in launches),
        )
