"""The answer does not depend on where the layers are."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serving.cluster import Cluster, import_model, wait_until
from tests.serving.network import HUB_ADDRESS
from tests.serving.streams import prompts, results, stream_all

PROMPTS = ["The old mill stood by the river, and", "Zoë's café in 東京 serves  🍜 and", *prompts(10)]


def transformers_text(model, texts, tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    replies = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        output = network.generate(
            ids, do_sample=False, max_new_tokens=tokens, eos_token_id=None, pad_token_id=0
        )
        replies.append(tokenizer.decode(output[0, ids.shape[1] :], clean_up_tokenization_spaces=False))
    return replies


@pytest.fixture(scope="module")
def one_worker_text(exact_model, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("one")) as cluster:
        cluster.serve(exact_model, "--workers", 1, "--threads", 1, "--no-speculation")
        return results(stream_all(cluster, PROMPTS, 32))


def test_greedy_text_matches_transformers(one_worker_text):
    assert one_worker_text[:3] == transformers_text("distilbert/distilgpt2", PROMPTS[:3], 32)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_the_demo_models_match_transformers(cluster, name):
    cluster.serve(import_model(name, "f32"), "--workers", 2, "--threads", 1)
    assert results(stream_all(cluster, PROMPTS[:2], 32)) == transformers_text(name, PROMPTS[:2], 32)
    assert len(cluster.layout()) == 2


def test_the_prediction_follows_the_load_in_hand(cluster, quick_model):
    def predicted():
        return cluster.describe()["predicted"]

    profile = cluster.folder / "timed"
    profile.mkdir(parents=True)
    curve = [[1, 1e-3], [64, 2e-3]]
    (profile / "profile.json").write_text(json.dumps({"version": 1, "decode": curve, "prompt": curve}))
    cluster.serve(quick_model, "--no-speculation")
    cluster.worker("timed", "--timed", profile, "--memory", "1GB")
    cluster.wait_healthy()
    assert predicted()["current_load_tokens_per_s"] == 0
    one_stream = 1 / (1e-3 * cluster.describe()["layers"])
    with cluster.open("/v1/completions", cluster.request("Once", 900) | {"stream": True, "ignore_eos": True}):
        wait_until(lambda: predicted()["current_load_tokens_per_s"] > 0.5 * one_stream, "a prediction")
        rates = predicted()
    assert rates["current_load_tokens_per_s"] < 1.2 * one_stream < rates["decode_tokens_per_s"] / 4


def test_two_workers_get_only_their_own_layers(cluster, exact_model, one_worker_text):
    cluster.serve(exact_model, "--wait-for", 2)
    for name in "ab":
        cluster.worker(name, "--max-layers", 4)
    assert results(stream_all(cluster, PROMPTS, 32)) == one_worker_text

    for name, node in cluster.nodes().items():
        cached = sum(part.stat().st_size for part in cluster.home(name).glob("cache/parts/*"))
        assert node["weight_bytes"] <= cached < node["weight_bytes"] + 1e6 < exact_model.stat().st_size


def test_overlapping_ranges_and_a_replicated_stage(cluster, exact_model, one_worker_text):
    layout = {"first": (0, 2), "left": (1, 5), "right": (1, 5), "last": (4, 6)}
    cluster.serve(exact_model, "--plan", cluster.plan(layout))
    for name in layout:
        cluster.worker(name, "--model", exact_model)
    assert results(stream_all(cluster, PROMPTS, 32)) == one_worker_text

    assert cluster.layout() == layout
    wait_until(
        lambda: all(node["tokens_processed"] for node in cluster.nodes().values()), "tokens on every worker"
    )
    assert not any(node["fetched_bytes"] for node in cluster.nodes().values())


def test_requests_outlast_a_small_kv_budget(cluster, exact_model, one_worker_text):
    cluster.serve(exact_model, "--context", 128)
    cluster.worker("small", "--model", exact_model, "--memory", "340MB")
    assert results(stream_all(cluster, PROMPTS, 32)) == one_worker_text
    assert cluster.nodes()["small"]["kv_blocks"] * 16 < len(PROMPTS) * 40


def test_openai_streams_from_workers_on_their_own_hosts(network, cluster, quick_model):
    cluster.serve(quick_model, "--cluster-host", HUB_ADDRESS, "--wait-for", 2)
    for name in "ab":
        cluster.worker(name, "--max-layers", 4, prefix=network.host(name))
    client = openai.OpenAI(base_url=cluster.url + "/v1", api_key="none", max_retries=0)

    def chat(prompt):
        chunks = list(
            client.chat.completions.create(
                model=cluster.model,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=16,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
        )
        return chunks[-1].usage.completion_tokens, chunks[-2].choices[0].finish_reason

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(chat, prompts(32))) == [(16, "length")] * 32
    assert {node["address"].split(":")[0] for node in cluster.nodes().values()} == set(
        map(network.address, "ab")
    )


def test_another_host_reaches_the_coordinators_own_worker(network, cluster, quick_model):
    layout = {"far": (0, 3), "local-0": (3, 6)}
    cluster.serve(quick_model, "--cluster-host", "0.0.0.0", "--workers", 1, "--plan", cluster.plan(layout))
    port = cluster.address.rsplit(":", 1)[1]
    cluster.worker("far", "--join", f"{HUB_ADDRESS}:{port}", prefix=network.host("far"))
    assert cluster.complete("The old mill", 4)
    assert cluster.layout() == layout
