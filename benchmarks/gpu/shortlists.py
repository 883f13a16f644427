"""How often a real model's draw needs more than the shortlist that the GPU sends."""

import json
import tempfile
from pathlib import Path

from tests.pretend_gpu.launches import DEVICE, Log, variables
from tests.serving.cluster import Cluster, import_model
from tests.serving.streams import Stream, prompts, results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_BYTES = 4 * 49152
STREAMS, TOKENS = 16, 64
SAMPLINGS = [
    {"temperature": 0.8, "top_p": 0.95, "top_k": 40},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.0},
]


def main() -> None:
    model = import_model(MODEL, "q8_0")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        log = Log(Path(folder) / "launches")
        cluster.serve(model, "--context", 256, "--no-speculation")
        cluster.variables = variables(log=log.path)
        cluster.worker("gpu", "--device", DEVICE, "--memory", "500MB", "--model", model)
        cluster.wait_healthy()
        cluster.complete("Once", 2)
        for sampling in SAMPLINGS:
            log.take()
            results(
                [
                    Stream(cluster, prompt, TOKENS, seed=seed, **sampling)
                    for seed, prompt in enumerate(prompts(STREAMS))
                ]
            )
            rows = sum(launch.bytes_to_host // ROW_BYTES for launch in log.take())
            print(
                f"{json.dumps(sampling)}: {rows / (STREAMS * TOKENS):.1%} of the rows came whole", flush=True
            )


if __name__ == "__main__":
    main()
