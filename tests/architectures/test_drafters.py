"""MTP layers and draft models change neither greedy text nor the distribution of sampled text."""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager

import gguf
import numpy as np
import pytest

from benchmarks.serving.rig import Link
from tests.architectures.models import KINDS, WITH_MTP, write_model
from tests.architectures.test_kinds import PROMPTS, TWO_TOKENS, chats
from tests.pretend_gpu.launches import DEVICE, variables
from tests.serving.cluster import Cluster, free_port, import_model, wait_until
from tests.serving.streams import Stream, results

GREEDY = TWO_TOKENS | {"temperature": 0}
PENALISED = TWO_TOKENS | {"frequency_penalty": 0.2}


@contextmanager
def split_in_two(model, folder, *flags, layers=5, slow=True, device="cpu"):
    """Over a slow link between the two, drafts pay, however fast or busy this machine is."""
    layout = {"first": (0, 2), "last": (2, layers)}
    with Cluster(folder) as cluster, ExitStack() as stack:
        cluster.serve(model, "--plan", cluster.plan(layout), *flags)
        cluster.variables = variables()
        for name in layout:
            port = free_port()
            link = Link(stack, port).slow_down(0.012 if slow else 0)
            cluster.worker(
                name,
                "--device",
                device,
                "--memory",
                "300MB",
                "--listen",
                f"127.0.0.1:{port}",
                "--advertise",
                link.address,
            )
        cluster.wait_for_layout(layout)
        cluster.wait_for_drafter()
        yield cluster


def texts(cluster):
    return [
        *(
            Stream(cluster, PROMPTS[0], 48, **sampling).result()
            for sampling in (GREEDY, TWO_TOKENS, PENALISED, {})
        ),
        *results([Stream(cluster, prompt, 32, **TWO_TOKENS) for prompt in PROMPTS]),
        *(text for text, _ in chats(cluster)),
    ]


def plain_texts(model, folder):
    with Cluster(folder / "plain") as cluster:
        cluster.serve(model, "--workers", 1, "--threads", 1, "--no-speculation", "--no-prefix-cache")
        found = texts(cluster)
        assert cluster.describe()["requests"]["drafted_tokens"] == 0
        return found


@pytest.mark.parametrize("name", WITH_MTP)
def test_mtp_leaves_the_text_unchanged(name, tmp_path):
    model = write_model(tmp_path, name)
    with split_in_two(model, tmp_path) as cluster:
        assert texts(cluster) == plain_texts(model, tmp_path)
        counts = cluster.describe()["requests"]
        assert counts["guessed_tokens"] > counts["right_guesses"] > 0
        assert counts["drafted_tokens"] > counts["accepted_drafts"] > 0
        assert "could not run" not in cluster.coordinator.log


def make_it_count(path, source):
    """Each token is followed by the next, which the MTP layer tells from its token or its state."""
    reader = gguf.GGUFReader(path, "r+")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    embedding = np.eye(*tensors["token_embd.weight"].shape)
    following = np.roll(embedding, -1, axis=0).T @ embedding
    halves = {"token": [np.eye(len(following)), 0 * following], "state": [0 * following, following]}[source]
    for name, values in tensors.items():
        values[...] = 1 if "norm" in name or name.endswith("scale") else 0
        if name.endswith(("token_embd.weight", "embed_tokens.weight")):
            values[...] = embedding
        if name == "output.weight" or name.endswith("shared_head_head.weight"):
            values[...] = np.roll(embedding, 1, axis=0)
        if name.endswith("eh_proj.weight"):
            values[...] = np.hstack(halves)
    reader.data.flush()


@pytest.mark.parametrize("name", [WITH_MTP[1], WITH_MTP[3]])
def test_mtp_leaves_the_text_unchanged_on_a_gpu(name, tmp_path):
    model = write_model(tmp_path, name)
    with split_in_two(model, tmp_path / "plain", "--no-speculation", slow=False, device=DEVICE) as cluster:
        plain = texts(cluster)
    with split_in_two(model, tmp_path, device=DEVICE) as cluster:
        assert texts(cluster) == plain
        counts = cluster.describe()["requests"]
        assert counts["drafted_tokens"] > counts["accepted_drafts"] > 0


@pytest.mark.parametrize("source, device", [("token", "cpu"), ("state", "cpu"), ("state", DEVICE)])
def test_an_mtp_layer_that_is_right_by_design_never_misses(source, device, tmp_path):
    model = write_model(tmp_path, WITH_MTP[0])
    make_it_count(model, source)
    with split_in_two(model, tmp_path, device=device) as cluster:
        Stream(cluster, [1, 2, 3], 100).result()
        counts = cluster.describe()["requests"]
        assert counts["guessed_tokens"] == counts["right_guesses"] > 60
        assert counts["drafted_tokens"] == counts["accepted_drafts"] > 60


@pytest.mark.parametrize("slow", [True, False], ids=["slow link", "loopback"])
@pytest.mark.parametrize("kinds", [("dense", "delta-net"), ("delta-net", "dense")], ids=" drafted by ".join)
def test_a_draft_model_leaves_the_text_unchanged(kinds, slow, tmp_path):
    model, draft = (write_model(tmp_path, KINDS[kind]) for kind in kinds)
    with split_in_two(model, tmp_path, "--draft", draft, layers=6, slow=slow) as cluster:
        assert texts(cluster) == plain_texts(model, tmp_path)
        counts = cluster.describe()["requests"]
        assert not slow or counts["guessed_tokens"] > counts["right_guesses"] > 0
        assert "failed" not in cluster.coordinator.log


@pytest.mark.parametrize("kind", ["dense", "delta-net"])
def test_a_model_that_drafts_for_itself_never_misses_even_when_it_samples(kind, tmp_path):
    model = write_model(tmp_path, KINDS[kind])
    with split_in_two(model, tmp_path, "--draft", model, layers=6) as cluster:
        # On a busy machine the drafter seems dear, and is asked only now and then.
        for seed in range(3, 33):
            Stream(cluster, PROMPTS[0], 100, temperature=1, seed=seed).result()
            counts = cluster.describe()["requests"]
            if counts["guessed_tokens"] > 20:
                break
        assert counts["guessed_tokens"] == counts["right_guesses"] > 20


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_reply_goes_on_without_its_drafter_which_then_returns(fault, tmp_path):
    model = write_model(tmp_path, KINDS["dense"])
    with split_in_two(model, tmp_path, "--draft", model, layers=6) as cluster:

        def guessed():
            return cluster.describe()["requests"]["guessed_tokens"]

        expected = Stream(cluster, PROMPTS[0], 120, temperature=1, seed=5).result()
        stream = Stream(cluster, PROMPTS[0], 120, temperature=1, seed=5)
        wait_until(lambda: stream.text, "the reply to begin")
        [drafter] = cluster.coordinator.children()
        os.kill(drafter, fault)
        assert stream.result() == expected
        wait_until(lambda: "drafter-1 lost" in cluster.coordinator.log, "the loss")
        if fault == signal.SIGSTOP:
            os.kill(drafter, signal.SIGCONT)
        cluster.wait_for_drafter()
        before = guessed()
        wait_until(
            lambda: Stream(cluster, PROMPTS[0], 60, temperature=1).result() and guessed() > before, "drafts"
        )
        assert set(cluster.nodes()) == {"first", "last"}


def test_a_drafter_comes_and_goes_with_its_model(tmp_path):
    first, second = (write_model(tmp_path, KINDS[kind]) for kind in ("dense", "experts"))
    with Cluster(tmp_path) as cluster:
        cluster.serve(first)
        cluster.worker("only", "--memory", "500MB")
        with cluster.open("/models/add", {"model": str(second), "draft": str(first)}) as response:
            assert response.status == 200, response.read()
        wait_until(lambda: "planned: drafter-1" in cluster.coordinator.log, "the drafter")
        assert len(cluster.coordinator.children()) == 1
        with cluster.open("/models/remove", {"model": str(second)}) as response:
            assert response.status == 200
        wait_until(lambda: not cluster.coordinator.children(), "the drafter to exit")
        assert cluster.describe()["absent"] == []
        assert Stream(cluster, PROMPTS[0], 4).result()


def test_a_draft_device_that_is_absent_is_refused(millrace, tmp_path):
    model = write_model(tmp_path, KINDS["dense"])
    command = [millrace, "serve", model, "--draft", model, "--draft-device", "cuda:97", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2
    assert "--draft-device: this machine has no usable 'cuda:97'" in done.stderr


def test_drafts_keep_the_sampling_distribution(tmp_path):
    """The draft model knows nothing of the model, so a bias towards its guesses would show."""
    model, draft = (write_model(tmp_path, KINDS[kind]) for kind in ("dense", "experts"))
    tokens, length, samples = (5, 9, 11), 4, 900
    body = {"logit_bias": dict.fromkeys(tokens, 30), "temperature": 2, "ignore_eos": True}
    with split_in_two(model, tmp_path, "--draft", draft, layers=6) as cluster:

        def ask(prompt, count, **more):
            with cluster.open("/v1/completions", cluster.request(prompt, count) | more) as response:
                return json.load(response)["choices"][0]

        def chances(reply):
            """Of each whole reply, from the model's own logprobs."""
            if len(reply) == length:
                return {"": 1.0}
            scored = [ask([7, *reply, token], 1, echo=True, logprobs=0)["logprobs"] for token in tokens]
            weights = np.exp(np.array([score["token_logprobs"][len(reply) + 1] for score in scored]) / 2)
            return {
                score["tokens"][len(reply) + 1] + rest: weight / weights.sum() * chance
                for token, score, weight in zip(tokens, scored, weights, strict=True)
                for rest, chance in chances([*reply, token]).items()
            }

        expected = chances([])
        seen = Counter(ask([7], length, seed=seed, **body)["text"] for seed in range(samples))
        counts = cluster.describe()["requests"]
    assert (
        counts["drafted_tokens"] > samples / 10 and 0 < counts["accepted_drafts"] < counts["drafted_tokens"]
    )
    assert set(seen) <= set(expected) and len(expected) == 81
    chi_square = sum(
        (seen[text] - samples * chance) ** 2 / (samples * chance) for text, chance in expected.items()
    )
    assert chi_square < 124.8  # Exceeded by chance once in 1,000 times, with 80 degrees of freedom.


def test_a_draft_model_with_another_tokenizer_is_refused(millrace, tmp_path):
    draft = write_model(tmp_path, KINDS["dense"])
    command = [
        millrace,
        "serve",
        import_model("distilbert/distilgpt2", "q8_0"),
        "--draft",
        draft,
        "--port",
        "0",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2
    assert f"--draft: {draft} has another tokenizer" in done.stderr
