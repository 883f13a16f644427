"""No request is lost, whatever happens to a worker. benchmarks/reliability has every fault on every stage."""

import json
import os
import signal

import pytest

from tests.serving.cluster import wait_until
from tests.serving.faults import FaultRig
from tests.serving.network import HUB_ADDRESS
from tests.serving.streams import Stream, prompts, results, stream_all

PLAIN = ("--no-speculation", "--no-prefix-cache")


def under_way(streams):
    wait_until(lambda: all(stream.text for stream in streams), "every stream's first token")
    return streams


def serve_halves(cluster, model, *worker_flags, serve_flags=()):
    layout = {"a": (0, 3), "b": (3, 6)}
    cluster.serve(model, "--plan", cluster.plan(layout), *PLAIN, *serve_flags)
    for name in layout:
        cluster.worker(name, "--model", model, *worker_flags)
    cluster.wait_for_layout(layout)


def test_streams_move_to_a_spare_route(network, cluster, exact_model):
    rig = FaultRig(cluster, network, exact_model)
    for case in [
        ("kill", "first", "decode"),
        ("freeze", "last", "prefill"),
        ("partition", "middle", "decode"),
    ]:
        outcome = rig.run(*case)
        assert outcome.texts == rig.undisturbed, case
        assert outcome.resumed > 0, case
    wait_until(
        lambda: not any(node["kv_blocks_allocated"] for node in cluster.nodes().values()), "all KV to be free"
    )


def test_survivors_are_replanned_with_sampler_and_grammar_state_intact(cluster, exact_model):
    serve_halves(cluster, exact_model)
    sampled = {"temperature": 1, "seed": 7, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    words = {"type": "array", "items": {"enum": ["mill", "race", "weir"]}, "minItems": 12, "maxItems": 12}
    schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": words}}

    def start():
        constrained = Stream(
            cluster, "Words:", 300, ignore_eos=False, response_format=schema, temperature=1, seed=3
        )
        return [constrained, *stream_all(cluster, prompts(3), 64, **sampled)]

    undisturbed = results(start())
    streams = under_way(start())
    cluster.workers["b"].kill()
    assert results(streams) == undisturbed
    assert len(json.loads(undisturbed[0])) == 12
    assert cluster.describe()["requests"]["resumed"] == len(streams)
    assert cluster.layout() == {"a": (0, 6)}


def test_requests_are_told_when_the_model_no_longer_fits(cluster, quick_model):
    serve_halves(cluster, quick_model, "--max-layers", 4, serve_flags=("--max-wait", "2s"))
    [stream] = under_way([Stream(cluster, "The mill", 1000)])
    cluster.workers["a"].kill()
    with pytest.raises(RuntimeError, match="a is missing.*does not fit.*2"):
        stream.result()
    assert not cluster.healthy()
    assert cluster.open("/v1/completions", cluster.request("The mill", 4)).status == 503

    cluster.worker("c", "--model", quick_model, "--max-layers", 4)
    cluster.wait_healthy()
    assert cluster.complete("The mill", 4)


def test_a_link_between_two_workers_is_routed_round(network, cluster, exact_model):
    layout = {"a": (0, 3), "b": (3, 6), "c": (3, 6)}
    cluster.serve(exact_model, "--cluster-host", HUB_ADDRESS, "--plan", cluster.plan(layout), *PLAIN)
    for name in layout:
        cluster.worker(name, "--model", exact_model, prefix=network.host(name))
    undisturbed = results(stream_all(cluster, prompts(8), 32))

    streams = under_way(stream_all(cluster, prompts(8), 32))
    network.isolate(["a", "b"])
    assert results(streams) == undisturbed
    doctor = cluster.start("doctor", "doctor", "--join", cluster.address)
    assert doctor.wait() == 1
    assert "from a to b" in doctor.log

    network.isolate(["a", "b"], False)
    cluster.wait_for_layout(layout)


def test_a_draining_worker_hands_over_and_exits(cluster, exact_model):
    serve_halves(cluster, exact_model)
    undisturbed = results(stream_all(cluster, prompts(4), 64))
    streams = under_way(stream_all(cluster, prompts(4), 64))
    cluster.workers["a"].signal(signal.SIGTERM)
    while cluster.workers["a"].popen.poll() is None and any(stream.is_alive() for stream in streams):
        assert cluster.healthy()
        streams[0].join(0.05)
    assert results(streams) == undisturbed
    assert cluster.workers["a"].wait() == 0
    assert cluster.layout() == {"b": (0, 6)}
    assert [event["kind"] for event in cluster.describe()["events"] if event["worker"] == "a"] == [
        "joined",
        "left",
    ]


def test_workers_outlive_the_coordinator_and_keep_their_weights(cluster, quick_model):
    cluster.serve(quick_model, "--wait-for", 2)
    for name in "ab":
        cluster.worker(name, "--max-layers", 4)
    text = cluster.complete("The mill", 8)
    layout = cluster.layout()
    assert all(node["fetched_bytes"] for node in cluster.nodes().values())

    cluster.coordinator.kill()
    cluster.serve(quick_model, "--cluster-port", cluster.address.rsplit(":", 1)[1], "--wait-for", 2)
    assert cluster.complete("The mill", 8) == text
    assert cluster.layout() == layout
    assert not any(node["fetched_bytes"] for node in cluster.nodes().values())


def test_a_flapping_worker_leaves_no_ghost(cluster, quick_model):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1, *PLAIN)
    for state in ("measuring", "serving", "measuring"):
        cluster.wait_healthy()
        streams = stream_all(cluster, prompts(4), 32)
        worker = cluster.worker("flapper", "--model", quick_model)
        wait_until(lambda s=state: cluster.nodes().get("flapper", {}).get("state") in (s, "serving"), state)
        worker.kill()
        results(streams)
        wait_until(lambda: list(cluster.nodes()) == ["local-0"], "the flapper to be gone")


def test_a_disconnect_frees_kv_on_every_stage(cluster, quick_model):
    serve_halves(cluster, quick_model)
    body = cluster.request("The mill", 1000) | {"stream": True, "ignore_eos": True}
    with cluster.open("/v1/completions", body) as response:
        response.readline()
        assert all(node["kv_blocks_used"] for node in cluster.nodes().values())
    wait_until(lambda: cluster.describe()["requests"]["running"] == 0, "the request to end")
    assert cluster.describe()["requests"]["decoded_tokens"] < 1000
    counts = ("kv_blocks_used", "kv_blocks_allocated")
    wait_until(
        lambda: not any(node[key] for node in cluster.nodes().values() for key in counts), "all KV to be free"
    )


def test_a_long_batch_is_not_mistaken_for_a_loss(cluster, quick_model, tmp_path):
    second_a_layer = "0,0\n1,1000\n2048,1000\n"
    for curve in ("prompt", "decode"):
        (tmp_path / f"{curve}_bs2time.csv").write_text(second_a_layer)
    cluster.serve(quick_model)
    cluster.worker("slow", "--timed", tmp_path)
    cluster.complete("Mill", 1)
    wait_until(lambda: cluster.nodes()["slow"]["busy_s"] > 5, "the batch to be reported")
    assert [event["kind"] for event in cluster.describe()["events"]] == ["joined", "planned"]
    assert cluster.nodes()["slow"]["timed"]


def test_a_crashed_local_worker_is_started_again(cluster, quick_model):
    coordinator = cluster.serve(quick_model, "--workers", 1, "--threads", 1)
    text = cluster.complete("The mill", 4)
    [worker] = coordinator.children()
    os.kill(worker, signal.SIGKILL)
    wait_until(
        lambda: [event["kind"] for event in cluster.describe()["events"]].count("planned") == 2, "a plan"
    )
    assert cluster.complete("The mill", 4) == text
