"""What a real cluster does when nothing is asked of it."""

import json

import numpy
import pytest
import torch
import transformers

from tests import checkpoints
from tests.api.template_replies import FOLDER
from tests.scripted_model import rewrite, write_model


def post(cluster, path, **body):
    with cluster.open(path, body) as response:
        reply = json.load(response)
    assert "error" not in reply, reply
    return reply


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


def test_a_reply_is_the_same_whatever_context_the_memory_allows(cluster, tmp_path):
    """Models such as Phi-3 have one set of RoPE factors for long contexts, and one for short ones."""
    keys = {"llama.context_length": 131072, "llama.rope.scaling.type": "longrope"}
    keys["llama.rope.scaling.original_context_length"] = 65536
    factors = {
        f"rope_factors_{name}.weight": numpy.full(16, factor, "f")
        for name, factor in [("long", 9), ("short", 1)]
    }
    model = rewrite(checkpoints.gguf("mistral"), tmp_path / "long.gguf", keys, factors)
    scores = {}
    for memory in ("40MB", "2GB"):
        cluster.serve(model)
        cluster.worker(memory, "--memory", memory)
        reply = post(cluster, "/v1/completions", prompt=list(range(40)), echo=True, logprobs=1, max_tokens=0)
        scores[cluster.describe()["context"] > 65536] = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert scores[False] == pytest.approx(scores[True], abs=1e-3)


def test_penalties_remember_the_tokens_from_before_a_call_went_wrong(cluster, tmp_path):
    """The model says 1 and then spoils a call. Under the grammar it just prefers 1 as the value too."""
    opening = b'\n{"name": "f", "arguments": {"x": '
    follows = {b"\n": b"1", b"1": "<tool_call>", "<tool_call>": opening, opening: b"!"}
    template = (FOLDER / "Qwen-Qwen3-0.6B.jinja").read_text()
    ids = write_model(
        tmp_path / "model.gguf",
        template,
        added=["<tool_call>", "</tool_call>"],
        pieces=[opening],
        follows=follows,
    )
    cluster.serve(tmp_path / "model.gguf", "--workers", 1, "--threads", 1, "--context", 2048)
    schema = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": tools,
        "temperature": 0,
        "max_tokens": 30,
    }
    body["logit_bias"] = {ids[b"1"]: 1, ids[b"2"]: 0.5, ids[b"}"]: 5}

    def value(**more):
        message = post(cluster, "/v1/chat/completions", **body, **more)["choices"][0]["message"]
        return json.loads(message["tool_calls"][0]["function"]["arguments"])["x"]

    assert (value(), value(presence_penalty=2)) == (1, 2)
