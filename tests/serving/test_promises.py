"""What a cluster promises when machines sleep, loads fail and models compete for memory."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.architectures import models as architectures
from tests.scripted_model import rewrite, write_model
from tests.serving.cluster import wait_until
from tests.serving.streams import prompts, results, stream_all
from tests.serving.test_pool import models_command, post, states, submit


def cached_tokens(cluster, prompt, model=None):
    reply = post(
        cluster, "/v1/completions", {"model": str(model or cluster.model), "prompt": prompt, "max_tokens": 1}
    )
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def absent(cluster):
    return {machine["name"]: machine["state"] for machine in cluster.describe()["absent"]}


def scripted_models(folder, count):
    paths = [folder / f"model{number}.gguf" for number in range(count)]
    for number, path in enumerate(paths):
        write_model(path, pieces=[b"piece %d" % number])
    return paths


@pytest.mark.parametrize("sleeper", ["a", "b", "coordinator"])
def test_a_needed_machine_that_sleeps_comes_back_with_its_kv(cluster, quick_model, sleeper):
    layout = {"a": (0, 3), "b": (3, 6)}
    cluster.serve(quick_model, "--plan", cluster.plan(layout), "--no-speculation")
    for name in layout:
        cluster.worker(name, "--model", quick_model, "--max-layers", 3)
    history = list(range(100, 300))
    cached_tokens(cluster, history)
    undisturbed = results(stream_all(cluster, prompts(3), 200, cache_prompt=False))

    streams = stream_all(cluster, prompts(3), 200, cache_prompt=False)
    wait_until(lambda: all(stream.text for stream in streams), "every stream's first token")
    process = cluster.workers.get(sleeper, cluster.coordinator)
    process.signal(signal.SIGSTOP)
    if process is cluster.coordinator:
        wait_until(lambda: "did not answer" in cluster.workers["a"].log, "the workers to notice")
    else:
        wait_until(lambda: absent(cluster) == {sleeper: "away"}, "the coordinator to notice")
        assert f"{sleeper} is missing" in post(cluster, "/health", None)["detail"]
    process.signal(signal.SIGCONT)

    assert results(streams) == undisturbed
    assert cluster.describe()["requests"]["resumed"] == 0 and absent(cluster) == {}
    assert cached_tokens(cluster, history) > 190


def test_the_context_stands_through_a_loss_and_what_can_be_served_is(cluster, tmp_path):
    [model] = scripted_models(tmp_path, 1)
    cluster.serve(model, "--wait-for", 2, "--no-speculation", "--max-wait", "3s", "--context", 32768)
    for name in "ab":
        cluster.worker(name, "--memory", "40MB")
    cluster.wait_healthy()
    context = cluster.describe()["context"]
    cluster.workers["b"].kill()
    wait_until(lambda: 0 < cluster.describe()["usable_context"] < context, "a stopgap")
    assert post(cluster, "/v1/models", None)["data"][0]["max_model_len"] == context
    assert cluster.complete("a", 4, ignore_eos=True) is not None

    too_long = [5] * (cluster.describe()["usable_context"] - 20)
    batch = submit(cluster, model, 1, prompt=too_long, max_tokens=40, ignore_eos=True)
    body = {"prompt": too_long, "max_tokens": 40, "ignore_eos": True}
    with cluster.open("/v1/completions", body) as refusal:
        error = json.load(refusal)["error"]
    assert (refusal.status, error["code"]) == (503, "context_reduced") and "b is missing" in error["message"]
    assert batch().status == "in_progress"

    cluster.worker("b", "--memory", "40MB")
    wait_until(lambda: batch().status == "completed", "the batch")
    assert batch().request_counts.completed == 1
    assert post(cluster, "/v1/completions", body)["usage"]["completion_tokens"] == 40


def test_a_worker_whose_load_fails_stays_and_tries_again(cluster, tmp_path):
    [model] = scripted_models(tmp_path, 1)
    cluster.serve(model, "--context", 256)
    cluster.home("a").write_text("A file stands where the worker's folder should be.")
    worker = cluster.worker("a")
    wait_until(lambda: "a cannot load the model" in cluster.describe()["detail"], "the failure")
    cluster.home("a").unlink()
    cluster.wait_healthy()
    assert worker.popen.poll() is None


@pytest.mark.parametrize("memory", [(), ("--memory", "600MB")])
def test_a_change_to_one_model_leaves_the_others_caches_alone(cluster, tmp_path, memory):
    kept, other = scripted_models(tmp_path, 2)
    cluster.serve(kept, "--workers", 1, "--threads", 1, "--context", 4096, *memory)
    history = [5, 6, 7] * 100
    cached_tokens(cluster, history)
    assert models_command(cluster, "add", other)[0] == 0
    cached_tokens(cluster, history, other)
    assert cached_tokens(cluster, history) > 280
    assert models_command(cluster, "remove", other)[0] == 0
    assert models_command(cluster, "add", other, "--context", 512)[0] == 0
    cached_tokens(cluster, history, other)
    assert cached_tokens(cluster, history) > 280


def test_an_idle_model_gives_its_memory_to_one_that_is_asked_for(cluster, quick_model, tmp_path):
    second = shutil.copy(quick_model, tmp_path / "second.gguf")
    cluster.serve(quick_model, second, "--workers", 1, "--threads", 1, "--context", 256, "--memory", "120MB")
    cluster.wait_healthy()
    assert list(states(cluster).values()) == ["serving", "sleeping"]
    text = cluster.complete("The mill", 4)
    assert cluster.complete("The mill", 4, model=str(second)) == text
    assert list(states(cluster).values()) == ["sleeping", "serving"] and cluster.healthy()
    batch = submit(cluster, quick_model, 2, max_tokens=1)
    wait_until(lambda: batch().request_counts.completed == 2, "a batch to wake the first model")


def test_a_model_that_cannot_fit_is_not_added(cluster, quick_model, tmp_path):
    [small] = scripted_models(tmp_path, 1)
    cluster.serve(small, "--workers", 1, "--threads", 1, "--context", 256, "--memory", "30MB")
    cluster.wait_healthy()
    status, message = models_command(cluster, "add", quick_model)
    assert status == 1 and "does not fit" in message and "max layers" not in message
    assert states(cluster) == {str(small): "serving"}


def test_twenty_models_on_one_worker_use_one_connection(cluster, tmp_path):
    models = scripted_models(tmp_path, 20)
    cluster.serve(*models, "--context", 256)
    worker = cluster.worker("only", *(word for model in models for word in ("--model", model)))
    wait_until(cluster.healthy, "every model", 300)
    with ThreadPoolExecutor(20) as threads:
        list(threads.map(lambda model: cached_tokens(cluster, [5] * 20, model), models))

    def connections():
        listing = subprocess.check_output(
            ["ss", "-Htnp", "state", "established", "dst", cluster.address], text=True
        )
        return listing.count(f"pid={worker.popen.pid},")

    wait_until(lambda: connections() == 1, "the worker's last probe to end")


@pytest.mark.parametrize("kind", ["window", "delta-net"])
def test_a_model_with_states_and_a_long_context_serves_many_chats(cluster, tmp_path, kind):
    source = architectures.write_model(tmp_path, architectures.KINDS[kind])
    architecture = source.stem.removesuffix("-moe")
    model = rewrite(source, tmp_path / "long.gguf", {f"{architecture}.context_length": 131072})
    cluster.serve(model, "--workers", 1, "--threads", 1)
    cluster.wait_healthy()
    assert cluster.describe()["context"] == 131072
    chats = [[10 + chat] * 100 for chat in range(10)]
    for chat in chats:
        cached_tokens(cluster, chat)
    body = {"max_tokens": 100_000, "ignore_eos": True, "stream": True}
    streams = [cluster.open("/v1/completions", body | {"prompt": [30 + number] * 20}) for number in range(16)]
    assert cluster.describe()["requests"]["running"] == 16
    for stream in streams:
        stream.close()
    assert all(cached_tokens(cluster, [*chat, 7, 7]) > 80 for chat in chats)
