"""Running a server: its file of settings, its open requests, drains from afar and usage."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.cluster import wait_until
from tests.serving.test_pool import models_command
from tests.serving.test_promises import cached_tokens, scripted_models

ALICE, BOB, BOSS = "alice's-secret", "bob's-secret", "the-boss-key"


def get(cluster, path, key=None):
    with cluster.open(path, key=key) as response:
        return json.load(response)


def listed(cluster, key=None):
    return {model["id"]: model["max_model_len"] for model in get(cluster, "/v1/models", key).get("data", [])}


def command(cluster, *arguments):
    process = cluster.start("client", *arguments, "--url", cluster.url)
    return process.wait(), process.log


@pytest.fixture
def lab(tmp_path):
    scripted_models(tmp_path, 3)
    path = tmp_path / "lab.toml"
    path.write_text(
        "# Our lab.\nthreads = 1\ncontext = 512\n\n"
        '[[models]]\nsource = "model0.gguf"\naliases = ["coder", "gpt-4o"]\ncontext = 1024\n\n'
        '# The small one.\n[[models]]\nsource = "model1.gguf"\nkv-type = "f32"\nno-speculation = true\n'
    )
    return path


def test_a_file_holds_the_models_and_sighup_reads_it_again(cluster, lab):
    cluster.serve(f"--config={lab}", "--workers", 1)
    assert listed(cluster) == {"model0.gguf": 1024, "coder": 1024, "gpt-4o": 1024, "model1.gguf": 512}
    history = [5, 6, 7] * 100
    cached_tokens(cluster, history, "coder")

    good = lab.read_text()
    lab.write_text(good.replace("gpt-4o", "writer").replace("model1", "model2") + "context = 256\n")
    cluster.coordinator.signal(signal.SIGHUP)
    expected = {"model0.gguf": 1024, "coder": 1024, "writer": 1024, "model2.gguf": 256}
    wait_until(lambda: listed(cluster) == expected, "the new settings")
    cached_tokens(cluster, history[:20], "model2.gguf")
    assert cached_tokens(cluster, history, "writer") > 280

    lab.write_text(good + "contxt = 3\n")
    cluster.coordinator.signal(signal.SIGHUP)
    wait_until(
        lambda: "lab.toml:15: a model has no setting 'contxt'" in cluster.coordinator.log, "the refusal"
    )
    assert listed(cluster) == expected


def test_added_and_removed_models_are_remembered(cluster, lab):
    third = lab.parent / "model2.gguf"
    cluster.serve(f"--config={lab}", "--workers", 1)
    flags = ["--alias", "third", "--context", 128, "--tensor-parallel", "auto", "--no-prefix-cache"]
    assert models_command(cluster, "add", third, *flags)[0] == 0
    assert models_command(cluster, "remove", "coder")[0] == 0
    assert "# Our lab." in lab.read_text() and "# The small one." in lab.read_text()
    cluster.interrupt()
    cluster.serve(f"--config={lab}", "--workers", 1)
    assert listed(cluster) == {"model1.gguf": 512, str(third): 128, "third": 128}
    assert [cached_tokens(cluster, [5] * 100, "third") for _ in range(2)] == [0, 0]


def test_sighup_changes_the_keys_but_never_takes_the_last(cluster, lab):
    models = lab.read_text()
    lab.write_text(f'api-key = "{BOSS}"\n{models}')
    cluster.serve(f"--config={lab}")
    (lab.parent / "keys").write_text(f"alice {ALICE}\n")
    lab.write_text(f'api-keys = "keys"\n{models}')
    cluster.coordinator.signal(signal.SIGHUP)
    wait_until(lambda: listed(cluster, ALICE), "the new key")
    assert not listed(cluster, BOSS)
    lab.write_text(models)
    cluster.coordinator.signal(signal.SIGHUP)
    wait_until(lambda: "only a restart" in cluster.coordinator.log, "the refusal")
    assert not listed(cluster)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "MODEL is required"),
        ("port = 70000", "lab.toml:1: --port: Value 70000 not in range"),
        ("prot = 1", "lab.toml:1: the server has no setting 'prot'"),
        ("\nno-keep-alive = 3", "lab.toml:2: no-keep-alive: takes true or false"),
        ("memory = 8GB", "lab.toml:1: not valid TOML"),
        ("[models]\nsource = 'a'", "lab.toml:1: each model's table begins with [[models]]"),
        ("[[models]]\ncontext = 5", "lab.toml:1: a model needs a source"),
        ("[[models]]\nsource = 'a'\nport = 5", "lab.toml:3: a model has no setting 'port'"),
        ("[[models]]\nsource = 'a'\ncontext = [5, 6]", "lab.toml:3: --context"),
        ("[[models]]\nsource = 'a'\n[[models]]\nsource = 'b'\naliases = ['a']", "'a' is named twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(cluster, tmp_path, text, message):
    (tmp_path / "lab.toml").write_text(text)
    server = cluster.start("coordinator", "serve", "--config", tmp_path / "lab.toml")
    assert server.wait() == 2 and message in server.log


def test_a_key_sees_and_cancels_its_own_requests_and_usage_survives_a_restart(cluster, tmp_path):
    [model] = scripted_models(tmp_path, 1)
    (tmp_path / "keys").write_text(f"alice {ALICE}\nbob {BOB}\n")
    flags = [
        "--api-keys",
        tmp_path / "keys",
        "--api-key",
        BOSS,
        "--workers",
        1,
        "--threads",
        1,
        "--no-speculation",
    ]
    cluster.serve(model, *flags)
    body = {"prompt": "a secret plan", "max_tokens": 100_000, "ignore_eos": True}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(cluster.open, "/v1/completions", body, key=ALICE)
        [request] = wait_until(
            lambda: [one for one in get(cluster, "/requests", ALICE)["requests"] if one["output_tokens"]],
            "a token",
        )
        assert (request["key"], request["model"], request["state"]) == ("alice", str(model), "decoding")
        assert request["prompt_tokens_done"] == request["prompt_tokens"] > 0
        assert get(cluster, "/requests", BOB) == {"requests": []}
        assert cluster.open(f"/requests/{request['id']}", method="DELETE", key=BOB).status == 404
        assert cluster.open(f"/requests/{request['id']}", key=ALICE).status == 405
        assert cluster.open("/workers/drain", {"worker": "local-0"}, key=ALICE).status == 403
        assert cluster.open("/conversations/clear", {}, key=ALICE).status == 403
        assert cluster.open("/conversations/clear", key=BOSS).status == 405
        assert request["id"] in command(cluster, "requests", "--api-key", BOSS)[1]
        assert command(cluster, "requests", "--cancel", request["id"], "--api-key", BOSS)[0] == 0
        assert json.load(reply.result())["error"]["code"] == "request_cancelled"
    assert (
        f"request {request['id']} key=alice model={model} outcome=request_cancelled"
        in cluster.coordinator.log
    )
    assert "secret" not in cluster.coordinator.log

    usage = get(cluster, "/cluster", ALICE)["keys"]
    assert usage[0]["completion_tokens"] >= request["output_tokens"]
    cluster.interrupt()
    cluster.serve(model, *flags)
    assert get(cluster, "/cluster", ALICE)["keys"] == usage


def test_a_worker_is_drained_from_afar_and_status_names_one_that_is_lost(cluster, tmp_path):
    [model] = scripted_models(tmp_path, 1)
    cluster.serve(model, "--wait-for", 3, "--context", 256)
    for name in "abc":
        cluster.worker(name)
    cluster.wait_healthy()
    assert command(cluster, "drain", "nobody")[0] == 1
    assert command(cluster, "drain", "a") == (0, "a has left the cluster\n")
    assert cluster.workers["a"].wait() == 0
    cluster.workers["b"].kill()
    wait_until(lambda: [machine["state"] for machine in cluster.describe()["absent"]] == ["gone"], "the loss")
    assert [cached_tokens(cluster, [5] * 65) for _ in range(2)] == [0, 64]
    status, text = command(cluster, "status")
    rows = {line.split()[0]: line.split() for line in text.splitlines() if line}
    assert status == 0 and rows["b"][2] == "gone" and rows[str(model)][2:5] == ["serving", "256", "49%"]
