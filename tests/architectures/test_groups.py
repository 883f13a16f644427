"""Groups give one worker's logits and text, and survive the loss of a member."""

import signal
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.serving.rig import Link
from tests.architectures.models import (
    DIVISIBLE,
    GROUP_KINDS,
    GROUP_TOLERANCE,
    KINDS,
    TOOLS,
    compare_cuts,
    write_model,
)
from tests.architectures.test_kinds import PROMPTS, chats, start_streams
from tests.serving.cluster import Cluster, free_port, wait_until
from tests.serving.streams import Stream, results


@pytest.mark.parametrize("name", DIVISIBLE)
def test_logits_are_one_workers(name, tmp_path):
    gguf = write_model(tmp_path, name)
    errors = compare_cuts(gguf, groups_against=gguf)["groups"]
    gguf.unlink()
    assert len(errors) == 5
    assert max(errors.values()) < GROUP_TOLERANCE


@pytest.mark.parametrize("kind", ["dense", "experts", "delta-net"])
def test_a_share_may_end_inside_a_quantized_block(kind, tmp_path):
    whole, small = write_model(tmp_path, GROUP_KINDS[kind]), tmp_path / "small.gguf"
    quantize = [TOOLS.parents[2] / "llama" / "bin" / "llama-quantize", "--allow-requantize"]
    for conversion in ([whole, small, "Q4_K_M"], [small, whole, "F32"]):
        subprocess.run([*quantize, *conversion], check=True, capture_output=True)
    # Inputs are rounded to bytes, in other blocks than on one worker. That must be no worse.
    result = compare_cuts(small, groups_against=whole)
    assert max(result["groups"].values()) < 1.5 * result["alone"] < 0.4


@pytest.fixture(scope="module", params=["dense", "experts", "MLA", "delta-net"])
def gguf(request, tmp_path_factory):
    yield (path := write_model(tmp_path_factory.mktemp("model"), GROUP_KINDS[request.param]))
    path.unlink()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), GROUP_KINDS["dense"])


def alone(gguf, folder):
    with Cluster(folder / "alone") as cluster:
        cluster.serve(gguf, "--workers", 1, "--threads", 1, "--no-speculation", "--no-prefix-cache")
        return [Stream(cluster, prompt, 64).result() for prompt in PROMPTS], [
            text for text, _ in chats(cluster)
        ]


def groups(cluster):
    found = {}
    for name, node in sorted(cluster.nodes().items()):
        if node["state"] == "serving":
            found.setdefault(node["group"], []).append(name)
    return sorted(names for group, names in found.items() if group)


def test_two_groups_in_a_pipeline_give_one_workers_text_and_lose_a_member(gguf, tmp_path):
    streams, answers = alone(gguf, tmp_path)
    layout = {"a": (0, 2), "b": (0, 2), "c": (2, 6), "d": (2, 6)}
    with Cluster(tmp_path) as cluster:
        cluster.serve(gguf, "--plan", cluster.plan(layout, {"a": 1, "b": 1, "c": 3, "d": 1}))
        for name in layout:
            cluster.worker(name, "--device", "cpu")
        cluster.wait_for_layout(layout)
        assert groups(cluster) == [["a", "b"], ["c", "d"]]
        fetched = {name: node["fetched_bytes"] for name, node in cluster.nodes().items()}
        assert sum(fetched.values()) < 1.15 * gguf.stat().st_size
        assert fetched["c"] > 2 * fetched["d"] > 0

        texts, cached = zip(*chats(cluster), strict=True)
        assert list(texts) == answers and cached[3] >= 78
        assert results(start_streams(cluster)) == streams

        for victim in "db":
            running = start_streams(cluster)
            wait_until(lambda running=running: all(stream.text for stream in running), "every first token")
            cluster.workers[victim].signal(signal.SIGKILL)
            assert results(running) == streams
        assert cluster.describe()["requests"]["resumed"] > 0


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "member"])
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda fault: fault.name
)
def test_a_forced_group_falls_back_to_the_worker_that_is_left(dense, victim, fault, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.serve(dense, "--tensor-parallel", 2, "--wait-for", 2, "--no-prefix-cache")
        for name in "ab":
            cluster.worker(name, "--device", "cpu", "--model", dense)
        wait_until(lambda: groups(cluster) == [["a", "b"]], "the group")
        assert {node["fetched_bytes"] for node in cluster.nodes().values()} == {0}
        expected = results([Stream(cluster, prompt, 160) for prompt in PROMPTS])
        running = [Stream(cluster, prompt, 160) for prompt in PROMPTS]
        wait_until(lambda: all(stream.text for stream in running), "every first token")
        name = list(cluster.nodes())[victim]
        cluster.workers[name].signal(fault)
        assert results(running) == expected
        wait_until(lambda: cluster.layout() == {"ab".replace(name, ""): (0, 6)}, "the other to serve alone")


def test_a_broken_link_between_members_costs_no_request(dense, tmp_path):
    with Cluster(tmp_path) as cluster, ExitStack() as stack:
        cluster.serve(dense, "--tensor-parallel", 2, "--wait-for", 2)
        links = []
        for name in "ab":
            port = free_port()
            links.append(Link(stack, port))
            cluster.worker(
                name, "--device", "cpu", "--listen", f"127.0.0.1:{port}", "--advertise", links[-1].address
            )
        wait_until(lambda: groups(cluster), "the group")
        expected = Stream(cluster, PROMPTS[0], 160).result()
        running = Stream(cluster, PROMPTS[0], 160)
        wait_until(lambda: running.text, "the first token")
        for link in links:
            link.relay.kill()
        assert running.result() == expected
        wait_until(lambda: cluster.healthy() and not groups(cluster), "a plan without the link")


def test_a_model_that_cannot_be_divided_falls_back_and_says_why(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.serve(
            write_model(tmp_path, KINDS["Mamba"]), "--tensor-parallel", 2, "--workers", 2, "--threads", 1
        )
        cluster.wait_healthy()
        assert groups(cluster) == [] and len(cluster.layout()) == 2
        assert "cannot divide the nemotron_h architecture" in cluster.describe()["choice"]
