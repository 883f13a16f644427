"""The deployment examples' own command lines, run on loopback. systemd, Slurm and Kubernetes take no part."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import checkpoints
import pytest
import yaml

from tests.serving.cluster import Cluster, free_port, wait_until

EXAMPLES = checkpoints.ROOT / "examples" / "deploy"
KEY = "a key that only tests use"


def systemd_commands():
    units = [(EXAMPLES / name).read_text() for name in ("millrace.service", "millrace-worker.service")]
    serve, worker = (re.search(r"^ExecStart=\S+ (.*)", unit, re.MULTILINE)[1].split() for unit in units)
    return serve, ["worker", *worker]


def kubernetes_commands():
    objects = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    return [
        item["spec"]["template"]["spec"]["containers"][0]["args"]
        for item in objects
        if item["kind"] == "Deployment"
    ]


def healthy(cluster):
    with contextlib.suppress(OSError), cluster.open("/health") as response:
        return response.status == 200


@pytest.mark.parametrize("commands", [systemd_commands, kubernetes_commands])
def test_the_commands_form_a_cluster(commands, tmp_path, monkeypatch):
    monkeypatch.setenv("MILLRACE_API_KEY", KEY)
    port, cluster_port = free_port(), free_port()
    serve, worker = commands()
    serve = [word.replace("0.0.0.0", "127.0.0.1") for word in serve]
    worker = [
        re.sub(r"\$\{COORDINATOR\}|millrace-cluster:7070", f"127.0.0.1:{cluster_port}", word)
        for word in worker
    ]
    with Cluster(tmp_path) as cluster:
        cluster.url = f"http://127.0.0.1:{port}"
        cluster.start(
            "worker", *[re.sub(r"(?<=--threads=)\d+", "1", word).replace("7GB", "200MB") for word in worker]
        )
        cluster.start(
            "serve",
            serve[0],
            checkpoints.gguf("llama"),
            *serve[2:],
            "--port",
            port,
            "--cluster-port",
            cluster_port,
        )
        wait_until(lambda: healthy(cluster), "a route")
        assert cluster.open("/v1/models").status == 401


def test_systemd_accepts_the_units(millrace, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    for unit in EXAMPLES.glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/usr/local/bin", str(millrace.parent)))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0 and "millrace" not in done.stderr, done.stderr


def test_the_slurm_script_with_a_stand_in_for_srun(millrace, tmp_path):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\n"$@" --threads 1 &\n"$@" --threads 1\n')
    srun.chmod(0o755)
    port, cluster_port = free_port(), free_port()
    variables = {"PATH": f"{tmp_path}:{millrace.parent}:{os.environ['PATH']}", "MILLRACE_HOME": str(tmp_path)}
    variables |= {
        "SLURM_JOB_NUM_NODES": "2",
        "ADDRESS": "127.0.0.1",
        "CLUSTER_PORT": str(cluster_port),
        "MILLRACE_API_KEY": KEY,
    }
    command = ["bash", EXAMPLES / "millrace.sbatch", checkpoints.gguf("llama"), "--port", str(port)]
    job = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
    try:
        cluster = Cluster(tmp_path)
        cluster.url = f"http://127.0.0.1:{port}"
        wait_until(lambda: job.poll() is not None or healthy(cluster), "a route")
        assert job.poll() is None
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
