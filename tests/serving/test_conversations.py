"""A long conversation with an agent computes little more than what is new in each turn."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.template_replies import FOLDER, FUNCTIONS
from tests.architectures.models import write_models
from tests.scripted_model import with_byte_vocabulary
from tests.serving.cluster import wait_until
from tests.serving.stores import counter, restored_tokens, stored_files, wait_stored
from tests.serving.streams import Stream
from tests.serving.test_operating import command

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


def chat(cluster, messages, max_tokens=4, **more):
    """Gives the reply's message, and how many of the prompt's tokens were computed."""
    body = {"messages": messages, "max_tokens": max_tokens, "seed": 1} | more
    with cluster.open("/v1/chat/completions", body) as response:
        reply = json.load(response)
    usage = reply["usage"]
    return reply["choices"][0]["message"], usage["prompt_tokens"] - usage["prompt_tokens_details"][
        "cached_tokens"
    ]


def test_a_compacted_conversation_resumes_at_the_end_of_its_system_prompt(cluster, model):
    cluster.serve(model, "--workers", 1, "--threads", 1)
    system = {"role": "system", "content": random.Random(1).randbytes(850).hex()}
    chat(cluster, [system, {"role": "user", "content": "A long task. " * 200}])
    assert chat(cluster, [system, {"role": "user", "content": "In short."}])[1] <= 64


def test_a_reply_that_is_spelt_otherwise_when_it_comes_back_is_in_the_cache(cluster, model):
    cluster.serve(model, "--workers", 1, "--threads", 1)
    messages = [{"role": "user", "content": "Write. " * 100}]
    # The template drops the empty thought from the reply's opening, so all that follows it moves.
    letters = {"logit_bias": {"97": 100, "98": 100}, "chat_template_kwargs": {"enable_thinking": False}}
    reply, first = chat(cluster, messages, 400, **letters)
    assert len(reply["content"]) == 400
    wait_until(lambda: counter(cluster, "computed_tokens") >= first + 400, "the reply to be computed anew")
    wait_until(lambda: counter(cluster, "running") == 0, "that to end")
    assert chat(cluster, [*messages, reply, {"role": "user", "content": "More."}], **letters)[1] <= 80


def test_a_prefix_that_many_share_is_charged_once(cluster, model):
    cluster.serve(model, "--no-speculation")
    cluster.worker("small", "--memory", "120MB")
    cluster.wait_healthy()
    shared = random.Random(1).choices(range(256), k=cluster.nodes()["small"]["kv_blocks"] * 16 * 2 // 5)
    cluster.complete(shared, 1)
    body = {"max_tokens": 2000, "ignore_eos": True, "stream": True}
    streams = [cluster.open("/v1/completions", body | {"prompt": [*shared, last]}) for last in range(4)]
    assert counter(cluster, "running") == len(streams)


def test_a_replay_with_memory_for_one_conversation_computes_little_but_new_tokens(cluster, model, tmp_path):
    cluster.serve(model, "--no-speculation")
    cluster.worker("small", "--memory", "90MB")
    cluster.wait_healthy()
    start = cluster.describe()["context"] - 2000
    rows = [
        f"{name},0,{start + 400 * turn},{bool(turn) * (start + 400 * turn - 400)},8\n"
        for name in "abc"
        for turn in range(4)
    ]
    (tmp_path / "turns.csv").write_text(
        "conversation,pause_s,prompt_tokens,kept_tokens,output_tokens\n" + "".join(rows)
    )
    status, output = command(cluster, "bench", "--conversations", tmp_path / "turns.csv")
    perfect = 3 * (start + 1200)
    assert status == 0 and f"a perfect cache would compute {perfect}" in output
    assert (
        perfect <= counter(cluster, "computed_tokens") <= 1.05 * perfect and restored_tokens(cluster) > start
    )


def test_the_cache_command_shows_and_clears_every_workers_store(cluster, model):
    cluster.serve(model, "--plan", cluster.plan({"near": (0, 3), "far": (3, 6)}))
    for name in ("near", "far"):
        cluster.worker(name)
    Stream(cluster, "word " * 300, 4).result()
    for name in ("near", "far"):
        wait_stored(cluster, [name], 1500)
    workers = json.loads(command(cluster, "cache", "conversations", "--json")[1])["workers"]
    assert sorted(worker["name"] for worker in workers if 0 < worker["bytes"] < worker["limit_bytes"]) == [
        "far",
        "near",
    ]
    local = cluster.start("far", "cache")
    assert local.wait() == 0 and "conversations of worker 0" in local.log

    assert command(cluster, "cache", "conversations", "--clear")[0] == 0
    wait_until(lambda: not stored_files(cluster, "near") + stored_files(cluster, "far"), "the files to go")


def test_another_keys_small_requests_never_make_a_long_prompt_start_again(cluster, model, tmp_path):
    (tmp_path / "keys").write_text("heavy heavy-secret\nlight light-secret\n")
    cluster.serve(model, "--api-keys", tmp_path / "keys", "--no-speculation")
    cluster.worker("small", "--memory", "90MB")
    cluster.wait_healthy()

    def describe():
        with cluster.open("/cluster", key="heavy-secret") as response:
            return json.load(response)

    def ask(key, length, seed):
        body = cluster.request(random.Random(seed).choices(range(256), k=length), 1)
        with cluster.open("/v1/completions", body, key=key) as response:
            return json.load(response)["usage"]["prompt_tokens"]

    # A long prompt and a short one do not fit together, and a key with four open gives way to a key with one.
    length = describe()["context"] - 20
    spare = 16 * describe()["nodes"][0]["kv_blocks"] - length
    short = max(length // 8, spare + 64)
    with ThreadPoolExecutor() as pool:
        heavy = [pool.submit(ask, "heavy-secret", length, seed) for seed in range(4)]
        light = 0
        for seed in range(1000):
            if any(request.done() for request in heavy):
                break
            time.sleep(0.1)
            light += ask("light-secret", short, 10 + seed)
    counts = describe()["requests"]
    assert counts["preempted"] > 0
    assert (
        counts["computed_tokens"] - light
        <= sum(request.result() for request in heavy) + 64 * counts["preempted"]
    )
