"""What a real cluster does when nothing is asked of it."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests import checkpoints
from tests.scripted_model import write_model

ROOT = checkpoints.ROOT


def post(cluster, path, **body):
    with cluster.open(path, body) as response:
        reply = json.load(response)
    assert "error" not in reply, reply
    return reply


def test_inputs_from_bug_reports_about_other_servers(shared):
    folder = shared / "cases" / "serving"
    command = [sys.executable, folder / "run_case.py", *sorted(folder.glob("*.json"))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_the_models_own_end_tokens_end_a_reply(cluster, tmp_path):
    follows = {b"a": b"</s>", b"</s>": b"b", b"b": "<|im_end|>", "<|im_end|>": b"c"}
    write_model(tmp_path / "model.gguf", pieces=[b"</s>"], follows=follows)
    cluster.serve(tmp_path / "model.gguf", "--workers", 1, "--threads", 1)
    assert cluster.complete("a", 32000) == "</s>b"
    assert "with a context of up to 131072 tokens" in cluster.coordinator.log


def test_a_prompts_log_probabilities_are_those_of_transformers(cluster):
    layout = {"upper": (0, 2), "lower": (2, 4)}
    cluster.serve(checkpoints.gguf("qwen3"), "--plan", cluster.plan(layout))
    for name in layout:
        cluster.worker(name)
    cluster.wait_for_layout(layout)
    prompt = [7 * i % 500 for i in range(300)]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.checkpoint("qwen3"))
    expected = torch.log_softmax(model(torch.tensor([prompt])).logits[0], -1)[range(299), prompt[1:]].tolist()
    for max_tokens in (1, 0):
        reply = post(cluster, "/v1/completions", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens)
        scores = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert len(scores) == 300 + max_tokens and scores[0] is None
        assert scores[1:300] == pytest.approx(expected, abs=0.02)


def test_the_prefix_cache_is_kept_apart_by_salt(cluster):
    cluster.serve(checkpoints.gguf("qwen3"), "--workers", 1, "--threads", 1)

    def cached(**more):
        reply = post(cluster, "/v1/completions", prompt=list(range(200)), max_tokens=1, **more)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(cache_prompt=False), cached(), cached(), cached(cache_prompt=False)] == [
        False,
        False,
        True,
        False,
    ]
    assert [cached(cache_salt="a"), cached(cache_salt="a"), cached(cache_salt="b")] == [False, True, False]


def test_the_context_is_as_long_as_memory_allows(cluster, tmp_path):
    write_model(tmp_path / "model.gguf")
    cluster.serve(tmp_path / "model.gguf")
    cluster.worker("small", "--memory", "40MB")
    cluster.wait_healthy()
    with cluster.open("/v1/models") as response:
        context = json.load(response)["data"][0]["max_model_len"]
    assert 2048 <= context < 131072 and f"{context} tokens" in cluster.coordinator.log
    reply = post(cluster, "/v1/completions", prompt=[5] * (context - 9), max_tokens=32000, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == context
