"""Every route of the real program, with spoiled requests. `make sweep` sends a million."""

import os
import re
from collections import Counter

from tests.api.template_replies import FOLDER
from tests.scripted_model import write_model
from tests.serving.malformed import Sweep
from tests.tiny_bert import write_bert

REQUESTS = int(os.environ.get("MILLRACE_SWEEP_REQUESTS", "8000"))
SEED = int(os.environ.get("MILLRACE_SWEEP_SEED", "0"))


def test_no_request_crashes_fails_or_hangs_the_server(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    template = (FOLDER / "Qwen3-Coder.jinja").read_text()
    write_model(
        tmp_path / "model.gguf", template, added=["<think>", "</think>", "<tool_call>", "</tool_call>"]
    )
    encoders = [write_bert(tmp_path / name, ranks=name == "reranker") for name in ("embedder", "reranker")]
    cluster.variables["HF_HUB_OFFLINE"] = "1"
    coordinator = cluster.serve("model.gguf", *encoders, "--workers", 1, "--threads", 1, "--context", 4096)
    cluster.wait_healthy()

    sweep = Sweep(cluster.url.removeprefix("http://"), SEED)
    for _ in range(REQUESTS):
        sweep.send_one()
    statuses = Counter()
    for (_, status), count in sweep.answers.items():
        statuses[status] += count
    peak_mb = coordinator.memory_bytes("VmHWM") / 1e6
    print(f"{REQUESTS} requests, by status: {dict(statuses)}; peak memory {peak_mb:.0f} MB")

    refused = {route for route, status in sweep.answers if status != 200}
    served = {route for route, status in sweep.answers if status == 200}
    assert served <= refused and refused - served == {
        "POST /models/add",
        "POST /models/remove",
        "POST /workers/drain",
        "GET /v1/models/absent",
        "DELETE /requests/absent",
    }
    with cluster.open("/absent") as listing:
        routes = set(re.findall(r"(?<= )/[\w/.]*\w", listing.read().decode())) - {"/v1"}
    assert routes <= {route.split()[1] for route in served}
    assert cluster.healthy() and " error " not in coordinator.log and cluster.interrupt() == 0
