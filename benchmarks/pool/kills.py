"""A batch of 10,000 lines on a real model, whose coordinator is killed three times."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.api.common import conclude
from benchmarks.pool.batches import client_of, submit
from tests.serving.cluster import Cluster, import_model, wait_until

LINES = 10_000


def has_answered(cluster: Cluster, batch: str, lines: int) -> bool:
    time.sleep(0.2)
    counts = client_of(cluster).batches.retrieve(batch).request_counts
    return counts is not None and counts.completed + counts.failed >= lines


def main() -> None:
    model = import_model("distilbert/distilgpt2", "q8_0")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        batch = ""
        for goal in (2000, 5000, 8000, LINES):
            for process in cluster.processes:
                process.kill()
            cluster.serve(model, "--workers", 1)
            batch = batch or submit(client_of(cluster), LINES, 1, 2)
            wait_until(partial(has_answered, cluster, batch, goal), f"{goal} answers", 600)
        client = client_of(cluster)
        output = wait_until(lambda: client.batches.retrieve(batch).output_file_id, "the results")
        rows = [json.loads(row) for row in client.files.content(output).text.splitlines()]
    checks = {
        "Each line is answered exactly once": [row["custom_id"] for row in rows]
        == list(map(str, range(LINES))),
        "Each answer is whole": all(
            row["response"]["body"]["usage"]["completion_tokens"] == 2 for row in rows
        ),
    }
    conclude({"Answers": len(rows)}, checks)


if __name__ == "__main__":
    main()
