"""Several models on the same workers, changed while they serve."""

import http.client
import json
import signal

import numpy
import pytest

from benchmarks.pool.batches import client_of
from tests.scripted_model import write_model
from tests.serving.cluster import wait_until
from tests.serving.encoders import (
    DOCUMENTS,
    EMBEDDER,
    QUERY,
    RERANKER,
    TEXTS,
    reference_embeddings,
    reference_scores,
)
from tests.serving.streams import Stream


def post(cluster, path, body):
    with cluster.open(path, body) as response:
        return json.load(response)


def models_command(cluster, *arguments):
    process = cluster.start("client", "models", *arguments, "--url", cluster.url)
    return process.wait(), process.log


def states(cluster):
    return {model["model"]: model["state"] for model in cluster.describe()["models"]}


def test_language_embedding_and_reranking_models_share_workers(cluster, quick_model, exact_model):
    cluster.serve(quick_model, exact_model, EMBEDDER, RERANKER, "--wait-for", 2, "--context", 256)
    for name in "ab":
        cluster.worker(name, "--memory", "900MB")
    cluster.wait_healthy()
    client = client_of(cluster).with_options(max_retries=0)
    assert [model.id for model in client.models.list()] == [
        str(quick_model),
        str(exact_model),
        EMBEDDER,
        RERANKER,
    ]
    assert cluster.complete("The capital of France is", 4) and cluster.complete(
        "The mill", 4, model=str(exact_model)
    )

    reply = client.embeddings.create(model=EMBEDDER, input=TEXTS)
    vectors = numpy.array([item.embedding for item in reply.data])
    expected, tokens = reference_embeddings(TEXTS)
    assert (vectors * expected).sum(axis=1).min() > 0.999
    assert reply.usage.prompt_tokens == tokens
    plain = post(cluster, "/v1/embeddings", {"input": TEXTS[0], "dimensions": 64})["data"][0]["embedding"]
    assert plain == pytest.approx(vectors[0][:64] / numpy.linalg.norm(vectors[0][:64]), abs=1e-5)

    ranked = post(cluster, "/v1/rerank", {"model": RERANKER, "query": QUERY, "documents": DOCUMENTS})[
        "results"
    ]
    scores = reference_scores(QUERY, DOCUMENTS)
    assert [result["index"] for result in ranked] == list(numpy.argsort(-scores))
    logits = [numpy.log(result["relevance_score"] / (1 - result["relevance_score"])) for result in ranked]
    assert logits == pytest.approx(sorted(scores, reverse=True), abs=0.05)
    assert ranked[0]["document"]["text"] == DOCUMENTS[ranked[0]["index"]]

    long = {"input": "mill " * 100_000}
    assert post(cluster, "/v1/embeddings", long)["error"]["code"] == "context_length_exceeded"
    assert (
        post(cluster, "/v1/embeddings", long | {"truncate_prompt_tokens": -1})["usage"]["prompt_tokens"]
        == 256
    )
    assert post(cluster, "/v1/embeddings", {"input": "[SEP]"})["usage"]["prompt_tokens"] == 5
    assert (
        post(cluster, "/v1/completions", {"model": EMBEDDER, "prompt": "a"})["error"]["code"]
        == "wrong_kind_of_model"
    )

    nodes = cluster.describe()["nodes"]
    for name in "ab":
        assert sum(node["weight_bytes"] + node["kv_bytes"] for node in nodes if node["name"] == name) <= 900e6
    [holder] = [node["name"] for node in nodes if node["model"] == EMBEDDER]
    cluster.workers[holder].kill()
    assert client.embeddings.create(model=EMBEDDER, input=TEXTS).data == reply.data
    assert cluster.complete("The mill", 4) and cluster.complete("The mill", 4, model=str(exact_model))


def test_models_come_and_go_under_an_open_reply(cluster, quick_model, exact_model, tmp_path):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1, "--no-speculation")
    undisturbed = Stream(cluster, "The mill", 900).result()
    assert models_command(cluster, "remove", quick_model)[0] == 1
    status, message = models_command(cluster, "add", tmp_path / "absent.gguf")
    assert status == 1 and "absent.gguf" in message

    stream = Stream(cluster, "The mill", 900, cache_prompt=False)
    assert models_command(cluster, "add", exact_model)[0] == 0
    assert cluster.healthy()
    assert models_command(cluster, "remove", quick_model)[0] == 0
    assert stream.is_alive()
    assert cluster.open("/v1/completions", cluster.request("The mill", 1)).status == 404
    assert stream.result() == undisturbed
    assert cluster.complete("The mill", 4, model=str(exact_model))
    assert states(cluster) == {str(exact_model): "serving"}
    assert "local-0" in models_command(cluster, "list")[1]
    # A local worker reads even an added model in place.
    assert max(part.stat().st_size for part in cluster.home("coordinator").glob("cache/parts/*")) < 1e6

    assert models_command(cluster, "add", quick_model)[0] == 0
    assert Stream(cluster, "The mill", 900).result() == undisturbed


def test_a_stopped_coordinator_finishes_its_open_replies(cluster, quick_model):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1, "--no-speculation")
    stream = Stream(cluster, "The mill", 300)
    wait_until(lambda: stream.text, "the first token")
    cluster.coordinator.signal(signal.SIGTERM)
    wait_until(lambda: not cluster.healthy(), "the server to refuse new work")
    assert cluster.open("/v1/completions", cluster.request("The mill", 1)).status == 503
    assert stream.result()
    assert cluster.coordinator.wait() == 0


def test_draining_the_only_worker_says_what_will_stop(cluster, quick_model):
    cluster.serve(quick_model)
    worker = cluster.worker("only", "--model", quick_model)
    cluster.wait_healthy()
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert "no other worker can take layers [0, 6)" in cluster.coordinator.log


def test_health_names_a_model_file_that_has_changed(cluster, quick_model, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(quick_model.read_bytes())
    cluster.serve(copy)
    with copy.open("r+b") as file:
        file.seek(-1_000_000, 2)
        file.write(b"rust")
    worker = cluster.worker("a")
    with pytest.raises(RuntimeError, match="copy.gguf has changed"):
        cluster.complete("The mill", 1)
    assert "copy.gguf has changed" in post(cluster, "/health", None)["detail"]
    assert worker.popen.poll() is None


def submit(cluster, model, count, **body):
    line = {"method": "POST", "url": "/v1/completions", "body": {"model": str(model), "prompt": "a"} | body}
    content = "".join(json.dumps(line | {"custom_id": str(number)}) + "\n" for number in range(count))
    client = client_of(cluster)
    file = client.files.create(file=content.encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    return lambda: client.batches.retrieve(batch.id)


def test_batches_of_a_model_that_is_gone_hold_up_no_other(cluster, tmp_path):
    kept, removed, forgotten = (tmp_path / f"{name}.gguf" for name in ("kept", "removed", "forgotten"))
    for model in (kept, removed, forgotten):
        write_model(model)
    cluster.serve(kept, removed, forgotten, "--context", 256)
    of_removed = submit(cluster, removed, 1)
    for _ in range(20):
        submit(cluster, forgotten, 1)
    assert models_command(cluster, "remove", removed)[0] == 0
    wait_until(lambda: of_removed().status == "failed", "the batch to fail")
    cluster.interrupt()

    cluster.serve(kept, "--workers", 1, "--threads", 1, "--port", cluster.url.rpartition(":")[2])
    fresh = submit(cluster, kept, 1)
    wait_until(lambda: fresh().status == "completed", "the new batch")
    assert "forgotten.gguf' is not served" in client_of(cluster).batches.list().data[1].errors.data[0].message


def test_embeddings_wait_in_a_bounded_queue(cluster):
    cluster.serve(EMBEDDER, "--max-requests", 2)
    body = json.dumps({"input": "mill"})
    waiting = [http.client.HTTPConnection(cluster.url.removeprefix("http://")) for _ in range(2)]
    for connection in waiting:
        connection.request("POST", "/v1/embeddings", body)
    wait_until(lambda: cluster.describe()["requests"]["waiting"] == 2, "a full queue")
    assert post(cluster, "/v1/embeddings", {"input": "mill"})["error"]["code"] == "queue_full"
    cluster.worker("a")
    assert [connection.getresponse().status for connection in waiting] == [200, 200]
