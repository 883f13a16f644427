"""A busy life of a cluster on a tiny model, across every thread boundary. `make tsan` runs it too."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests import checkpoints
from tests.scripted_model import write_model
from tests.serving.cluster import import_model, wait_until
from tests.serving.malformed import Sweep
from tests.serving.streams import Stream, prompts, results, stream_all
from tests.tiny_bert import write_bert


def test_joins_losses_drains_and_a_restart_under_load(cluster):
    model = import_model(checkpoints.checkpoint("llama"), "f32")
    cluster.serve(model, "--wait-for", 2, "--objective", "latency")
    cluster.worker("a", "--harvest")
    cluster.worker("b")
    texts = [prompt[:20] for prompt in prompts(8)]
    expected = results(stream_all(cluster, texts, 48))

    def survives(disturbance):
        streams = stream_all(cluster, texts, 48)
        constrained = Stream(cluster, "A list", 16, ignore_eos=False, response_format={"type": "json_object"})
        disturbance()
        for path in ("/cluster", "/cluster.toml", "/metrics"):
            assert cluster.open(path).status == 200
        assert constrained.result().lstrip().startswith("{")
        assert results(streams) == expected

    survives(lambda: cluster.worker("c"))
    wait_until(lambda: cluster.nodes().get("c", {}).get("state") in ("spare", "serving"), "c to be measured")
    survives(lambda: cluster.workers["a"].signal(signal.SIGTERM))
    survives(cluster.workers["b"].kill)
    assert cluster.workers["a"].wait() == 0

    assert cluster.interrupt() == 0
    cluster.serve(model, "--cluster-port", cluster.address.rsplit(":", 1)[1], "--workers", 2, "--threads", 1)
    survives(cluster.wait_healthy)


def test_every_route_at_once_with_batches_and_embeddings(cluster, tmp_path):
    encoders = [write_bert(tmp_path / name, ranks=name == "reranker") for name in ("embedder", "reranker")]
    write_model(tmp_path / "model.gguf")
    cluster.variables["HF_HUB_OFFLINE"] = "1"
    coordinator = cluster.serve(
        tmp_path / "model.gguf", *encoders, "--workers", 1, "--threads", 1, "--context", 2048
    )
    cluster.wait_healthy()

    def sweep(seed):
        sender = Sweep(cluster.url.removeprefix("http://"), seed)
        for _ in range(400):
            sender.send_one()
        coordinator.signal(signal.SIGHUP)
        return sender.answers

    with ThreadPoolExecutor() as pool:
        answers = sum(pool.map(sweep, range(4)), Counter())
    assert answers["POST /v1/batches", 200] and answers["POST /v1/embeddings", 200]
    assert cluster.interrupt() == 0
