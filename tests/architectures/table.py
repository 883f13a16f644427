"""Cuts every model of llama.cpp's tests at every legal place, and writes docs/architectures.md.

Exits with 1 if any logits differ from llama.cpp's.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.architectures.models import GEMMA3N_TOLERANCE, TOLERANCE, compare_cuts, faults, worst, write_models

PAGE = Path(__file__).resolve().parents[2] / "docs" / "architectures.md"
INTRODUCTION = """# Architectures

`make architectures` writes this page. It takes the small random models of llama.cpp's own `test-llama-archs`,
and runs each one at every legal cut: {models} models of {architectures} architectures, at {cuts} cuts.

- With llama.cpp's kernels, the logits of prompts, decodes and mixed batches equal unsplit llama.cpp's, bit
  for bit.
- With Millrace's kernels, the runs also fork, take back drafts and enter a stage part-way. The error is the
  root mean square of the difference over that of the logits, in the worst row, and may be at most
  {tolerance}. Millrace computes GELU where llama.cpp looks it up in a 16-bit table, and `gemma3n`, which has
  44 of them in a row, may differ by {gemma3n}.
- Those runs have an F32 cache. With the default F16 cache the error may also be up to twice that which
  llama.cpp itself has with it.
- A sequence that is saved under one split and restored under another gives the same logits as one that was
  kept, bit for bit. `grok`, whose attention adds up its cells in the order in which they lie, may differ by
  1e-06.

The layer numbers are those of the test model. A real model's forbidden cuts are read from its own header in
the same way. A model marked for snapshots has windows or recurrent states; [Scheduling](scheduling.md) says
what follows.

These do not generate text token by token, and are refused: {refused}.

| Architecture | Layers | Snapshots | Error | No cut before layer |
|---|---|---|---|---|
"""


def examine(gguf: Path) -> dict[str, Any] | str:
    try:
        return compare_cuts(gguf)
    except RuntimeError as error:
        return str(error)


def row(results: list[dict[str, Any]]) -> str:
    """Of one architecture, with and without experts."""
    first = results[0]
    by_reason: dict[str, list[str]] = {}
    for layer, reason in first["forbidden"].items():
        by_reason.setdefault(reason, []).append(layer)
    forbidden = "; ".join(f"{', '.join(layers)}: {reason}" for reason, layers in by_reason.items())
    error = max(worst(result, "our kernels") for result in results)
    snapshots = "yes" if first["snapshots"] else ""
    return f"| `{first['architecture']}` | {first['layers']} | {snapshots} | {error:.0e} | {forbidden} |\n"


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_models(Path(folder))
        files = sorted(Path(folder).glob("*.gguf"))
        outcomes = dict(zip((file.stem for file in files), pool.map(examine, files), strict=True))
    by_architecture: dict[str, list[dict[str, Any]]] = {}
    refused = []
    failures = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, dict):
            by_architecture.setdefault(outcome["architecture"], []).append(outcome)
            failures += [f"{name}: {fault}" for fault in faults(outcome)]
        elif "does not generate text" in outcome:
            refused.append(f"`{name.rsplit('-', 1)[0]}`")
        else:
            failures.append(f"{name}: {outcome}")
    if failures:
        print("\n".join(failures))
        return 1
    results = [result for group in by_architecture.values() for result in group]
    cuts = sum(len(result["cuts"]) - 1 for result in results)
    introduction = INTRODUCTION.format(
        models=len(results),
        architectures=len(by_architecture),
        cuts=cuts,
        tolerance=TOLERANCE,
        gemma3n=GEMMA3N_TOLERANCE,
        refused=", ".join(refused),
    )
    PAGE.write_text(introduction + "".join(row(group) for _, group in sorted(by_architecture.items())))
    print(f"{len(by_architecture)} architectures equal llama.cpp at all {cuts} legal cuts.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
