"""What the API's benchmarks share."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from tests.serving.cluster import Cluster, import_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def two_stages(model: str, *flags: object, quantization: str = "q8_0") -> Iterator[Cluster]:
    """`model` in halves on two one-thread workers."""
    path = import_model(model, quantization)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve(path, "--wait-for", 2, *flags)
        layers = cluster.describe()["layers"]
        for name in ("upper", "lower"):
            cluster.worker(name, "--max-layers", layers - 1)
        cluster.wait_healthy()
        yield cluster


def conclude(figures: Mapping[str, object], checks: Mapping[str, bool]) -> NoReturn:
    """Prints a Markdown table, and exits with 1 if a check failed."""
    print("| Measure | Result |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {f'{value:,.1f}' if isinstance(value, float) else value} |")
    for name, passed in checks.items():
        print(f"| {name} | {'yes' if passed else 'NO'} |")
    sys.exit(0 if all(checks.values()) else 1)
