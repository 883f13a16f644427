"""Kills, freezes and cuts off each stage, in prefill and in decode, under 16 streams. Needs root."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from tests.serving.cluster import Cluster, import_model
from tests.serving.faults import FAULTS, PHASES, STAGES, FaultRig
from tests.serving.network import Network


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS, action="append", help="default: all")
    faults = parser.parse_args().fault or FAULTS
    model = import_model("distilbert/distilgpt2", "f32")
    passed = True
    print("| Fault | Stage | Phase | Resumptions | Same text | Noticed (s) | Longest pause (s) |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Network() as network, Cluster(Path(folder)) as cluster:
        rig = FaultRig(cluster, network, model)
        for fault, stage, phase in product(faults, STAGES, PHASES):
            outcome = rig.run(fault, stage, phase)
            same = sum(text == wanted for text, wanted in zip(outcome.texts, rig.undisturbed, strict=True))
            passed &= (
                same == 16 and outcome.resumed > 0 and outcome.noticed_s < 3 and outcome.longest_pause_s < 5
            )
            cells = [fault, stage, phase, outcome.resumed, f"{same} of 16"]
            cells += [f"{outcome.noticed_s:.2f}", f"{outcome.longest_pause_s:.2f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("Every target is met." if passed else "A target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
