"""What users stored with a release still opens."""

import json
import shutil
import socket
import subprocess

from benchmarks.harvest.host import Host
from tests.serving.cluster import Cluster


def report(*command):
    return json.loads(subprocess.check_output([*command, "--json"]))


def test_a_cluster_file_and_its_plan(millrace, shared):
    inputs = [shared / "released" / "cluster.toml", "--model", "llama3.1-8b"]
    stored = json.loads((shared / "released" / "plan.json").read_text())
    simulated = report(millrace, "simulate", *inputs, "--plan", shared / "released" / "plan.json")
    layers = {node["name"]: node["layers"] for node in simulated["nodes"]}
    assert layers == {node["name"]: node["layers"] for node in stored["nodes"] if node["layers"]}
    assert simulated["decode_tokens_per_s"] > 0.9 * stored["predicted"]["decode_tokens_per_s"]


def test_an_imported_model_and_a_profile(millrace, shared, tmp_path):
    model = shared / "released" / "tiny.gguf"
    (tmp_path / "home.toml").write_text(
        'network = { bandwidth = "1Gbit/s", latency = "1ms" }\n'
        'machines = [{ device = "small-cpu", memory = "1GB" }]\n'
    )
    profiles = shared / "released" / "profiles"
    plan = report(millrace, "plan", tmp_path / "home.toml", "--model", model, "--profiles", profiles)
    assert plan["predicted"]["decode_tokens_per_s"] > 0
    with Cluster(tmp_path) as cluster:
        cluster.serve(model, "--workers", 2, "--threads", 1)
        assert cluster.complete("The miller", 8, ignore_eos=True) == "The wheel turns.!The wheel"


def test_a_harvest_queue(shared):
    with Host(manager=False) as host:
        folder = host.home / "state" / "harvest" / socket.gethostname()
        folder.mkdir(mode=0o700, parents=True)
        shutil.copy(shared / "released" / "queue.sqlite", folder)
        tasks = host.json("list")["tasks"]
    assert [task["name"] for task in tasks][:2] == ["finished", "failed"]
    assert len(tasks) == 3
