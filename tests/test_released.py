"""What users stored with a release still opens. Each folder of tests/released was written by that commit."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from benchmarks.harvest.host import Host
from benchmarks.pool.batches import client_of
from tests.serving.cluster import Cluster, wait_until

FIRST, SECOND = (Path(__file__).with_name("released") / commit for commit in ("1b39386", "619355b"))


def report(*command):
    return json.loads(subprocess.check_output([*command, "--json"]))


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda folder: folder.name)
def test_a_cluster_file_and_its_plan(millrace, release):
    stored = json.loads((release / "plan.json").read_text())
    inputs = [FIRST / "cluster.toml", "--model", "llama3.1-8b", "--plan", release / "plan.json"]
    simulated = report(millrace, "simulate", *inputs)
    layers = {node["name"]: node["layers"] for node in simulated["nodes"]}
    stages = {
        node.get("group", node["name"]): node for node in reversed(stored["nodes"])
    }  # A group is its first.
    assert layers == {node["name"]: node["layers"] for node in stages.values() if node["layers"]}
    assert simulated["decode_tokens_per_s"] > 0.9 * stored["predicted"]["decode_tokens_per_s"]


def test_an_imported_model_and_a_profile(millrace, tmp_path):
    model = FIRST / "tiny.gguf"
    (tmp_path / "home.toml").write_text(
        'network = { bandwidth = "1Gbit/s", latency = "1ms" }\n'
        'machines = [{ device = "small-cpu", memory = "1GB" }]\n'
    )
    plan = report(
        millrace, "plan", tmp_path / "home.toml", "--model", model, "--profiles", FIRST / "profiles"
    )
    assert plan["predicted"]["decode_tokens_per_s"] > 0
    with Cluster(tmp_path) as cluster:
        cluster.serve(model, "--workers", 2, "--threads", 1)
        assert cluster.complete("The miller", 8, ignore_eos=True) == "The wheel turns.!The wheel"


def test_a_harvest_queue():
    with Host(manager=False) as host:
        folder = host.home / "state" / "harvest" / socket.gethostname()
        folder.mkdir(mode=0o700, parents=True)
        shutil.copy(FIRST / "queue.sqlite", folder)
        before = [(task["name"], task["command"], task["result"]) for task in host.json("list")["tasks"]]
        host.start_manager()
        assert before == [
            (task["name"], task["command"], task["result"]) for task in host.json("list")["tasks"]
        ]
    assert [name for name, _, _ in before] == ["finished", "failed", "queued"]


def test_a_shared_harvest_queue(tmp_path):
    shutil.copytree(SECOND / "shared-queue" / "queue-0", tmp_path / f"queue-{os.getuid()}").chmod(0o700)
    with Host(manager=False, MILLRACE_HARVEST_QUEUE=str(tmp_path)) as host:
        assert [(task["name"], task["state"]) for task in host.json("list")["tasks"]] == [
            ("queued", "submitted")
        ]


def test_a_batch_store_keeps_its_results_and_finishes_its_open_batch(tmp_path, monkeypatch):
    store = shutil.copy(SECOND / "batches.sqlite", tmp_path)
    monkeypatch.chdir(FIRST)
    with Cluster(tmp_path) as cluster:
        cluster.serve("tiny.gguf", "--workers", 1, "--threads", 1, "--batches", store)
        client = client_of(cluster)
        wait_until(
            lambda: all(batch.status == "completed" for batch in client.batches.list()), "the open batch"
        )
        lines = [
            [json.loads(line)["custom_id"] for line in client.files.content(file).text.splitlines()]
            for batch in client.batches.list()
            for file in (batch.input_file_id, batch.output_file_id)
        ]
    assert lines == 2 * [["q0", "q1"]] + 2 * [["q0", "q1", "q2"]]
