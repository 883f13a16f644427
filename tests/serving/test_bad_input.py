"""Mistakes get a clear error, and leave nothing half written."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from tests.serving import network as namespaces
from tests.serving.cluster import wait_until


@pytest.mark.parametrize("flag", ["--port", "--cluster-port"])
def test_a_port_in_use(cluster, quick_model, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(RuntimeError, match=f"{port}.*in use"):
            cluster.serve(quick_model, flag, port)


def test_a_truncated_model(cluster, quick_model, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(quick_model.read_bytes()[:20_000_000])
    with pytest.raises(RuntimeError, match="cut.gguf.*truncated"):
        cluster.serve(cut)
    assert cluster.coordinator.wait() == 2


def test_a_model_that_does_not_fit_says_by_how_much(cluster, quick_model):
    cluster.serve(quick_model)
    cluster.worker("tiny", "--memory", "60MB")
    with pytest.raises(RuntimeError, match=r"does not fit.*\d+(\.\d+)? MB"):
        cluster.complete("The mill", 4)
    assert not cluster.healthy()
    assert "does not fit" in cluster.coordinator.log


def test_a_prompt_past_the_context(cluster, quick_model):
    cluster.serve(quick_model, "--context", 64)
    response = cluster.open("/v1/completions", cluster.request("mill " * 100, 4))
    assert response.status == 400
    assert json.load(response)["error"]["code"] == "context_length_exceeded"


def test_a_plan_with_a_hole(cluster, quick_model):
    with pytest.raises(RuntimeError, match="plan.json.*layer"):
        cluster.serve(quick_model, "--plan", cluster.plan({"a": (0, 2), "b": (3, 6)}))


def test_a_name_in_use(cluster, quick_model):
    cluster.serve(quick_model, "--wait-for", 2)
    cluster.worker("twin")
    wait_until(cluster.nodes, "the first twin")
    second = cluster.worker("twin")
    assert second.wait() == 2
    assert '"twin" is in use' in second.log
    assert list(cluster.nodes()) == ["twin"]


def test_a_full_disk(cluster, quick_model):
    if not namespaces.available():
        pytest.skip("mounting a small disk needs root")
    cluster.serve(quick_model)
    home = cluster.home("full")
    home.mkdir()
    on_small_disk = 'mount -t tmpfs -o size=20m none "$0" && exec "$@"'
    worker = cluster.worker("full", prefix=["unshare", "-m", "sh", "-c", on_small_disk, str(home)])
    wait_until(lambda: "not enough disk space" in cluster.coordinator.log, "the failure")
    assert "not enough disk space" in worker.log and worker.popen.poll() is None
    its_home = Path(f"/proc/{worker.popen.pid}/root{home}")
    assert all(part.suffix == ".gguf" for part in its_home.glob("cache/parts/*"))

    subprocess.run(
        ["nsenter", "-m", "-t", str(worker.popen.pid), "mount", "-o", "remount,size=1g", home], check=True
    )
    cluster.wait_healthy()


def test_a_cut_transfer_resumes_and_a_damaged_part_is_fetched_again(cluster, quick_model):
    cluster.serve(quick_model)
    cluster.worker("a")
    text = cluster.complete("The mill", 8)
    cluster.workers["a"].kill()
    wait_until(lambda: not cluster.nodes(), "the loss to be noticed")

    *_, layer, embedding = sorted(
        cluster.home("a").glob("cache/parts/*"), key=lambda part: part.stat().st_size
    )
    missing = layer.stat().st_size + embedding.stat().st_size - 30_000_001
    layer.write_bytes(layer.read_bytes()[:-4] + b"rust")
    embedding.with_suffix(".gguf.partial").write_bytes(embedding.read_bytes()[:30_000_001])
    embedding.unlink()
    cluster.worker("a")
    cluster.wait_healthy()
    assert cluster.complete("The mill", 8) == text
    assert cluster.nodes()["a"]["fetched_bytes"] == missing


def test_doctor_names_what_is_wrong(cluster, quick_model, exact_model):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1)
    cluster.wait_healthy()

    def wrong(*flags, **options):
        doctor = cluster.start("doctor", "doctor", "--json", *flags, **options)
        status = doctor.wait()
        findings = [finding["detail"] for finding in json.loads(doctor.log)["findings"] if not finding["ok"]]
        assert status == bool(findings)
        return " ".join(findings)

    assert wrong("--join", cluster.address, "--model", quick_model) == ""
    assert "hash" in wrong("--join", cluster.address, "--model", exact_model)
    assert "wrong token" in wrong("--join", cluster.address, token="some other token entirely")
    assert "a worker's port" in wrong("--join", cluster.nodes()["local-0"]["address"])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "refused" in wrong("--join", f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--join"),
        (["--join", "nowhere"], "HOST:PORT"),
        (["--join", "127.0.0.1:1", "--memory", "8"], "unit"),
    ],
)
def test_bad_worker_flags(millrace, flags, message):
    result = subprocess.run([millrace, "worker", *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert message in result.stderr
