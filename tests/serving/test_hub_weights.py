"""A model that stays on the hub: the coordinator has its header, and each worker fetches its own parts."""

import shutil

import pytest

from tests import checkpoints
from tests.mock_hub import MockHub
from tests.serving.cluster import wait_until

HALVES = {"a": (0, 3), "b": (3, 6)}


@pytest.fixture
def hub(cluster, quick_model, tmp_path):
    hub = MockHub()
    hub.files = {"tiny-Q8_0.gguf": quick_model.read_bytes()}
    hub.size = quick_model.stat().st_size
    hub.token = "hf_secret"
    cluster.variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
    }
    cluster.variables |= {
        "HF_TOKEN": hub.token,
        "HF_HUB_OFFLINE": "0",
        "MILLRACE_OUTAGE_S": "1",
        "no_proxy": "*",
    }
    yield hub
    hub.close()


@pytest.fixture
def text(cluster, quick_model):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1)
    reply = cluster.complete("The mill", 8)
    cluster.coordinator.kill()
    return reply


def sent(hub):
    return sum(hub.served.values())


def stored(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def start(cluster, layout=HALVES):
    for process in cluster.processes:
        process.kill()
    cluster.serve("acme/tiny", "--plan", cluster.plan(layout))
    for name in layout:
        cluster.worker(name)


def test_workers_fetch_their_own_parts_once(cluster, text, hub, tmp_path):
    start(cluster)
    assert cluster.complete("The mill", 8) == text
    nodes = cluster.nodes().values()
    headers = sent(hub) - sum(node["fetched_bytes"] for node in nodes)
    assert headers < 10e6 and stored(cluster.home("coordinator")) < 10e6 and stored(tmp_path / "hf") == 0
    assert all(node["fetched_bytes"] < 0.8 * hub.size for node in nodes)

    before = sent(hub)
    cluster.variables["MILLRACE_LOG"] = "debug"
    start(cluster)
    assert cluster.complete("The mill", 8) == text
    assert sent(hub) == before
    assert not any("hashing" in process.log for process in cluster.processes[-3:])


def test_a_model_takes_few_requests_and_connections(cluster, hub):
    start(cluster, {"a": (0, 6)})
    cluster.wait_healthy()
    assert hub.hub_requests < 15 and len(hub.times) < 60 and hub.connections < 10
    assert hub.tokens_at_storage == []


def test_a_new_commit_does_not_fetch_an_unchanged_file_again(cluster, text, hub):
    assert cluster.start("a", "import", "acme/tiny").wait() == 0
    before = sent(hub)
    hub.commit = "f" * 40
    start(cluster)
    assert cluster.complete("The mill", 8) == text and sent(hub) == before


def test_a_whole_model_is_checked_against_the_published_hash(cluster, hub):
    hub.corrupt = True
    start(cluster, {"a": (0, 6)})
    wait_until(lambda: "checksum is not the hub's" in cluster.workers["a"].log, "the refusal")
    assert not cluster.healthy() and stored(cluster.home("a") / "cache" / "parts") < 1e6


def test_a_worker_without_the_token_is_served_through_the_coordinator(cluster, text, hub):
    cluster.serve("acme/tiny")
    cluster.variables["HF_TOKEN"] = ""
    worker = cluster.worker("a")
    assert cluster.complete("The mill", 8) == text
    assert "no weights from the hub" in worker.log
    assert sent(hub) < 1.1 * hub.size
    assert not any(
        hub.token.encode() in path.read_bytes() for path in cluster.home("a").rglob("*") if path.is_file()
    )


def test_a_newcomer_fetches_from_a_peer_and_a_copy_is_read_in_place(cluster, text, hub, quick_model):
    cluster.serve("acme/tiny", "--tensor-parallel", "off")
    cluster.worker("a")
    cluster.wait_healthy()
    before = sent(hub)
    cluster.worker("b")
    cluster.worker("c", "--model", quick_model)
    wait_until(lambda: len(cluster.layout()) == 3, "the newcomers to serve")
    assert (
        sent(hub) - before < 10e6  # The header, to check the whole file's hash.
        and cluster.nodes()["b"]["fetched_bytes"] > 0 == cluster.nodes()["c"]["fetched_bytes"]
    )
    cluster.workers["a"].kill()
    cluster.workers["c"].kill()
    assert cluster.complete("The mill", 8) == text


def test_a_killed_transfer_resumes_and_damage_is_fetched_again(cluster, text, hub):
    hub.allowance = 43_000_000  # The header, the positions and one block of the embedding.
    cluster.variables["MILLRACE_OUTAGE_S"] = "60"
    start(cluster, {"a": (0, 6)})
    transfer = wait_until(
        lambda: (found := cluster.nodes().get("a", {}).get("transfer")) and hub.allowance == 0 and found,
        "the hub to stall",
    )
    assert transfer["left_s"] > 0 and transfer["done_bytes"] < transfer["total_bytes"]
    cluster.workers["a"].kill()
    kept = sum(path.stat().st_size for path in cluster.home("a").glob("cache/parts/*.partial"))
    spoiled = cluster.home("b")
    shutil.copytree(cluster.home("a"), spoiled)
    hub.allowance = None
    start(cluster, {"a": (0, 6)})
    assert cluster.complete("The mill", 8) == text
    assert kept > 0 and cluster.nodes()["a"]["fetched_bytes"] <= hub.size - kept

    def damage(path):
        with path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"rust" * 100_000)

    damage(next(spoiled.glob("cache/parts/*.partial")))
    start(cluster, {"b": (0, 6)})
    assert cluster.complete("The mill", 8) == text
    assert cluster.nodes()["b"]["fetched_bytes"] > hub.size - kept

    largest = max(cluster.home("a").glob("cache/parts/*"), key=lambda path: path.stat().st_size)
    damage(largest)
    start(cluster, {"a": (0, 6)})
    assert cluster.complete("The mill", 8) == text
    assert cluster.nodes()["a"]["fetched_bytes"] == largest.stat().st_size


def test_a_group_fetches_its_shares(cluster, hub):
    model = checkpoints.gguf("qwen3")
    hub.files = {"tiny.gguf": model.read_bytes()}
    replies = []
    for name in ("acme/tiny", model):
        cluster.serve(name, "--tensor-parallel", 2, "--wait-for", 2)
        for worker in "ab":
            cluster.worker(worker)
        replies.append(cluster.complete("The mill", 8))
        assert all(node["group"] for node in cluster.nodes().values())
    assert replies[0] == replies[1]
