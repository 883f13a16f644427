"""A long conversation with an agent computes little more than what is new in each turn."""

import json
import random

import pytest

from tests.api.template_replies import FOLDER, FUNCTIONS
from tests.architectures.models import write_models
from tests.scripted_model import with_byte_vocabulary

TURNS = 20
SPARE_TOKENS = 256


def conversation(cluster, seed):
    """Yields each turn's prompt tokens, those that the turn added, and those that were computed."""
    rng = random.Random(seed)
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    messages = [
        {"role": "system", "content": "You mend code. " * 40},
        {"role": "user", "content": f"Task {seed}."},
    ]
    known = 0
    for turn in range(TURNS):
        with cluster.open(
            "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 8, "seed": 1}
        ) as response:
            usage = json.load(response)["usage"]
        length = usage["prompt_tokens"]
        yield length, length - known, length - usage["prompt_tokens_details"]["cached_tokens"]
        known = length
        # What comes back is not the tokens that the model made, as when a template writes a call anew.
        call = {"id": f"call{turn}", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        messages.append({"role": "assistant", "reasoning_content": "I look.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": rng.randbytes(320).hex()})


@pytest.fixture(params=["llama-dense", "qwen35moe-moe"], ids=["dense", "recurrent"])
def model(request, tmp_path):
    write_models(tmp_path, [request.param])
    template = (FOLDER / "Qwen3.5-4B.jinja").read_text()
    with_byte_vocabulary(tmp_path / f"{request.param}.gguf", tmp_path / "chat.gguf", template)
    return tmp_path / "chat.gguf"


def test_a_conversation_that_fills_the_memory_keeps_its_history(cluster, model):
    cluster.serve(model)
    cluster.worker("small", "--memory", "90MB")
    cluster.wait_healthy()
    context = cluster.describe()["context"]
    prompt = random.Random(1).choices(range(256), k=context - 20)

    def ask(length, **more):
        with cluster.open(
            "/v1/completions", cluster.request(prompt[:length], 8) | {"logprobs": 1} | more
        ) as response:
            reply = json.load(response)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"][
            "token_logprobs"
        ]

    ask(context - 300)
    cached, scores = ask(len(prompt))
    assert cached > context - 400 and scores == pytest.approx(
        ask(len(prompt), cache_prompt=False)[1], abs=1e-4
    )


def test_two_long_conversations_take_turns(cluster, model):
    cluster.serve(
        model, "--workers", 2, "--threads", 1, "--plan", cluster.plan({"local-0": (0, 3), "local-1": (3, 6)})
    )
    turns = [
        turn for both in zip(conversation(cluster, 1), conversation(cluster, 2), strict=True) for turn in both
    ]
    worst = max(computed - added for _, added, computed in turns)
    print(f"{turns[-1][0]} tokens; at most {worst} were computed beyond a turn's new ones")
    assert turns[-1][0] > 16_000 and worst <= SPARE_TOKENS
