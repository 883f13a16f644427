"""Serving on a GPU. It is the pretend one, unless the build finds another."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.pretend_gpu.launches import DEVICE, variables
from tests.serving.cluster import MILLRACE, Cluster, import_model
from tests.serving.streams import prompts, results, stream_all


@pytest.fixture
def gpu(exact_model, cluster):
    command = [MILLRACE, "profile", exact_model, "--device", "none"]
    devices = subprocess.run(command, capture_output=True, text=True).stderr.rsplit("has: ", 1)[1].strip()
    if devices == "cpu":
        cluster.variables = variables()
        return DEVICE
    return devices.split(", ")[0]


def test_one_command_offers_the_gpu_and_the_cpu_for_what_does_not_fit(gpu, cluster, tmp_path):
    model = import_model("distilbert/distilgpt2", "f16")
    with Cluster(tmp_path / "reference") as reference:
        reference.serve(model)
        reference.worker("alone", "--device", "cpu", "--model", model)
        expected = results(stream_all(reference, prompts(4), 12))

    layout = {f"box/{gpu}": (2, 6), "box/cpu": (0, 2)}
    cluster.serve(model, "--context", 128, "--plan", cluster.plan(layout))
    cluster.worker("box", "--memory", "400MB", "--model", model)
    cluster.wait_for_layout(layout)
    assert results(stream_all(cluster, prompts(4), 12)) == expected


def test_a_gpu_that_fails_leaves_the_cpu_serving(gpu, cluster, quick_model):
    """A GPU's back end reports most errors by aborting."""
    layout = {f"box/{gpu}": (2, 6), "box/cpu": (0, 2)}
    cluster.serve(quick_model, "--context", 128, "--plan", cluster.plan(layout))
    worker = cluster.worker("box", "--memory", "600MB", "--model", quick_model)
    cluster.wait_for_layout(layout)
    children = worker.children()
    on_gpu, on_cpu = sorted(children, key=lambda child: gpu not in Path(f"/proc/{child}/cmdline").read_text())
    os.kill(on_gpu, signal.SIGABRT)
    assert cluster.complete("The old mill", 4)
    assert Path(f"/proc/{on_cpu}").exists()


def test_a_worker_offers_its_idle_time_beside_any_gpu(gpu, cluster, quick_model):
    cluster.serve(quick_model, "--context", 128)
    cluster.worker("box", "--device", gpu, "--harvest", "--memory", "600MB", "--model", quick_model)
    assert cluster.complete("The old mill", 4)
