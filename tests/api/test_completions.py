"""What requests mean, and how replies are written."""

import json

import openai
import pytest

from tests import checkpoints
from tests.api.scripted import HELLO, MODEL, chunks

TEXT = 'Le café 水车 🙂🧑‍🚀 says "hi"\n\tand \\ leaves.'


def encode(text):
    return checkpoints.tokenizer("qwen3").encode(text).ids


def test_a_reply_has_its_text_usage_and_route(server):
    server.script(reply=TEXT)
    reply = server.openai.chat.completions.create(model=MODEL, messages=HELLO)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", TEXT, "stop")
    assert choice.route == ["upper", "lower"]
    assert reply.usage.prompt_tokens == len(server.seen()["generations"][0]["prompt"])
    assert reply.usage.completion_tokens == len(encode(TEXT)) + 1
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_stream_has_a_chunk_a_token_and_splits_no_character(server):
    server.script(reply=TEXT)
    events = chunks(
        server.chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    )
    *tokens, last = events
    assert "".join(event["choices"][0]["delta"]["content"] for event in tokens) == TEXT
    assert [event["choices"][0]["delta"].get("role") for event in tokens[:2]] == ["assistant", None]
    assert [event["choices"][0]["finish_reason"] for event in tokens[-2:]] == [None, "stop"]
    assert all(event["usage"] is None for event in tokens)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == len(tokens)
    assert len({(event["id"], event["created"], event["model"]) for event in events}) == 1


def test_without_include_usage_every_chunk_has_a_choice(server):
    assert all(len(event["choices"]) == 1 for event in chunks(server.complete(stream=True)))


def test_a_character_cut_off_by_the_limit_is_replaced(server):
    server.script(reply="🚀")
    choice = server.complete(max_tokens=2).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("\ufffd", "length")


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_ignore_eos_gives_exactly_the_tokens_asked_for(server, limit):
    reply = server.chat(ignore_eos=True, **{limit: 50}).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (50, "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("ce tu", "The ra"),
        ([f"no{i}" for i in range(13)] + ["wheel", "turns"], "The race "),
        (["wheel!"], "The race turns the wheel"),
    ],
)
def test_stop_strings_match_across_tokens(server, stop, text):
    server.script(reply="The race turns the wheel")
    assert server.complete(stop=stop, max_tokens=99).json()["choices"][0]["text"] == text
    events = chunks(server.complete(stop=stop, max_tokens=99, stream=True))
    assert "".join(event["choices"][0]["text"] for event in events) == text
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    assert server.seen()["running"] == 0


def test_every_sampling_parameter_reaches_the_cluster(server):
    asked = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125, "presence_penalty": -1.5}
    asked |= {
        "frequency_penalty": 2,
        "repetition_penalty": 1.25,
        "seed": 2**63 + 1,
        "logit_bias": {"17": -100},
    }
    assert (
        server.chat(**asked, max_tokens=9, stop=None, logprobs=None, user="x", unheard_of=1).status_code
        == 200
    )
    (generation,) = server.seen()["generations"]
    assert generation.items() >= (asked | {"max_tokens": 9}).items()


def test_choices_are_numbered_by_prompt_and_seeded_apart(server):
    reply = server.complete(prompt=["one", [5, 6, 7]], n=3, seed=4).json()
    generations = server.seen()["generations"]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [generation["prompt"] for generation in generations] == [encode("one")] * 3 + [[5, 6, 7]] * 3
    assert len({generation["seed"] for generation in generations[:3]}) == 3
    assert reply["usage"]["prompt_tokens"] == len(encode("one")) + 3

    texts = ["", ""]
    for chunk in server.openai.chat.completions.create(model=MODEL, messages=HELLO, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == ["Hello there."] * 2


def test_chat_logprobs_spell_the_reply_in_bytes(server):
    server.script(reply=TEXT)
    request = {"model": MODEL, "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    entries = server.openai.chat.completions.create(**request).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TEXT
    assert all([top.logprob for top in entry.top_logprobs] == [-0.5, -1.5, -2.5] for entry in entries)
    stream = server.openai.chat.completions.create(**request, stream=True)
    streamed = [chunk.choices[0].logprobs for chunk in stream]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == entries


def test_completion_logprobs_and_echo(server):
    choice = server.openai.completions.create(model=MODEL, prompt="Hi", logprobs=0).choices[0]
    tokens = choice.logprobs.tokens
    assert "".join(tokens) == choice.text == "Hello there."
    assert choice.logprobs.text_offset == [len("".join(tokens[:i])) for i in range(len(tokens))]
    assert choice.logprobs.top_logprobs == [{token: -0.5} for token in tokens]
    assert server.complete(prompt="Hi. ", echo=True).json()["choices"][0]["text"] == "Hi. Hello there."


def test_content_parts_and_the_developer_role_read_as_plain_messages(server):
    plain = [{"role": "system", "content": ""}, {"role": "user", "content": "a\nb"}]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    fancy = [{"role": "developer", "content": ""}, {"role": "user", "content": parts}]
    assert server.prompt_of(server.chat(messages=fancy)) == server.prompt_of(server.chat(messages=plain))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [None]}, "messages[0].role"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": 7}]}]}, "messages[0].content[0].type"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1e30}, "max_tokens"),
        ({"n": 65}, "n"),
        ({"seed": 0.5}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": True}, "stream_options"),
        ({"mirostat": 2}, "mirostat"),
        ({"best_of": 2}, "best_of"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_chat_request_is_400_and_names_the_parameter(server, body, param):
    response = server.chat(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert param in error["message"]
    assert server.seen()["generations"] == []


@pytest.mark.parametrize("prompt", [None, [], [640], [-1], [1, None], [[1], 2], {"text": "x"}, 7])
def test_a_bad_prompt_is_400(server, prompt):
    assert server.complete(prompt=prompt).status_code == 400


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "must be an object"),
        (b"[" * 100_000, "nested deeper"),
        (json.dumps({str(i): 0 for i in range(100_000)}).encode(), "more than 2048 members"),
    ],
    ids=range(5),
)
def test_a_bad_body_is_400(server, content, cause):
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_the_context_bounds_prompt_and_reply(server):
    server.script(context=100)
    assert (
        server.complete(prompt=[5] * 90, max_tokens=32000, ignore_eos=True).json()["usage"]["total_tokens"]
        == 100
    )
    for body in ({"prompt": [5] * 100}, {"prompt": "x " * 2_000_000}):
        assert server.complete(**body).json()["error"]["code"] == "context_length_exceeded"
    assert server.chat(ignore_eos=True).json()["usage"]["total_tokens"] == 100


def test_models_are_named_as_typed(server):
    assert [model.id for model in server.openai.models.list()] == [MODEL]
    assert server.openai.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL):
        server.openai.completions.create(model="other", prompt="Hi")


def test_a_failure_is_503_before_the_first_token_and_an_event_after(server):
    server.script(fail_after=0)
    response = server.chat(stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    server.script(fail_after=2)
    stream = server.openai.chat.completions.create(model=MODEL, messages=HELLO, n=2, stream=True)
    with pytest.raises(openai.APIError, match="no longer fits"):
        list(stream)
    assert server.seen()["running"] == 0
