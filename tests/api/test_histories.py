"""Nothing that a client puts into its own history ends the conversation, or spoils its cached prefix."""

import base64
import json
import re

import pytest

from tests.api import template_replies
from tests.api.protocols import body_of, named_events
from tests.api.scripted import HELLO, Scripted

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
NOTES = base64.b64encode(b"The weir is open.").decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
LEFT_OUT = "which this model cannot read"
OBJECT = {"type": "object", "properties": {"city": {"type": "string"}}}


def says(role, *parts):
    return {"role": role, "content": list(parts)}


def result(*parts, **more):
    return says("user", {"type": "tool_result", "tool_use_id": "1", "content": list(parts)} | more)


def document(**source):
    return says("user", {"type": "document", "source": source})


HISTORIES = [
    (CHAT, [says("user", IMAGE_URL)], LEFT_OUT),
    (CHAT, [says("user", {"type": "input_audio", "input_audio": {"data": ""}})], LEFT_OUT),
    (
        CHAT,
        [says("user", {"type": "file", "file": {"file_data": f"data:text/plain;base64,{NOTES}"}})],
        "weir",
    ),
    (
        CHAT,
        [{"role": "assistant", "tool_calls": [CALL]}, says("tool", IMAGE_URL) | {"tool_call_id": "1"}],
        LEFT_OUT,
    ),
    (
        CHAT,
        [
            {
                "role": "assistant",
                "tool_calls": [CALL | {"function": {"name": "look", "arguments": '{"a": "cu'}}],
            }
        ],
        "look",
    ),
    (CHAT, [{"role": "tool", "tool_call_id": "lost", "content": "An orphan"}], "An orphan"),
    (CHAT, [{"role": "user", "content": "Half \ud83d of a pair"}], "Half \ufffd of"),
    (CHAT, [{"role": "assistant", "content": ""}, {"role": "system", "content": "Late rule"}], "Late rule"),
    (RESPONSES, [says("user", {"type": "input_image", "image_url": "data:,"})], LEFT_OUT),
    (RESPONSES, [says("user", {"type": "input_file", "file_id": "file-1"})], LEFT_OUT),
    (RESPONSES, [{"type": "web_search_call", "id": "1", "status": "completed"}], LEFT_OUT),
    (RESPONSES, [{"type": "compaction", "encrypted_content": "x"}, {"id": "msg_1"}], LEFT_OUT),
    (
        RESPONSES,
        [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}],
        LEFT_OUT,
    ),
    (MESSAGES, [says("user", IMAGE)], LEFT_OUT),
    (MESSAGES, [document(type="text", media_type="text/plain", data="The weir is open.")], "weir"),
    (MESSAGES, [document(type="base64", media_type="application/pdf", data=NOTES)], LEFT_OUT),
    (MESSAGES, [says("assistant", USE), result(IMAGE)], LEFT_OUT),
    (MESSAGES, [says("assistant", USE), result(is_error=True)], "The call failed."),
    (
        MESSAGES,
        [says("assistant", {"type": "server_tool_use", "id": "1"}, {"type": "of_next_year"})],
        LEFT_OUT,
    ),
]


def send(server, path, history, **more):
    body = {"input" if path == RESPONSES else "messages": history} | more
    return server.http.post(path, content=json.dumps(body))


@pytest.mark.parametrize(("path", "history", "told"), HISTORIES)
def test_the_model_reads_what_it_can_and_is_told_of_the_rest(qwen, path, history, told):
    qwen.script()
    body_of(send(qwen, path, [*HELLO, *history, *HELLO]))
    assert told in qwen.last_prompt()


@pytest.mark.parametrize(
    "name",
    [
        "google-gemma-2-2b-it",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "openai-gpt-oss-120b",
        "meta-llama-Llama-3.1-8B-Instruct",
    ],
)
def test_a_strict_template_takes_every_history_too(name):
    with Scripted(chat_template=template_replies.FOLDER / f"{name}.jinja") as server:
        for path, history, _ in HISTORIES:
            body_of(send(server, path, [*HELLO, *history, *HELLO]))


@pytest.mark.parametrize(
    ("path", "tool"),
    [(MESSAGES, {"type": "web_search_20250305", "name": "web_search"}), (RESPONSES, {"type": "web_search"})],
)
def test_a_request_for_a_search_is_refused(server, path, tool):
    response = send(server, path, HELLO, tools=[tool])
    assert response.status_code == 400 and tool["type"] in response.text


def deferring_turns(path):
    """The tools of a first and a second turn, and what the second adds to the history."""
    if path == MESSAGES:
        search = {"name": "look", "input_schema": OBJECT}
        found = {"name": "weather", "description": "Forecasts", "input_schema": OBJECT, "defer_loading": True}
        return (
            [search],
            [search, found],
            [says("assistant", USE), result({"type": "tool_reference", "tool_name": "weather"})],
        )
    search = {
        "type": "tool_search",
        "execution": "client",
        "description": "Finds tools",
        "parameters": OBJECT,
    }
    found = {"type": "function", "name": "weather", "description": "Forecasts", "parameters": OBJECT}
    call = {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "sky"}}
    return [search], [search], [call, {"type": "tool_search_output", "call_id": "1", "tools": [found]}]


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_loading_a_deferred_tool_keeps_the_prefix(qwen, path):
    first_tools, second_tools, added = deferring_turns(path)
    qwen.script(reply='<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    body_of(send(qwen, path, HELLO, tools=first_tools, max_tokens=1, max_output_tokens=1))
    first = qwen.last_prompt()
    reply = body_of(send(qwen, path, [*HELLO, *added], tools=second_tools))
    second = qwen.last_prompt()
    assert second.startswith(first) and "Forecasts" in second.removeprefix(first)
    assert reply["content" if path == MESSAGES else "output"][-1]["name"] == "weather"


def test_usage_and_endings_are_as_anthropic_defines_them(server):
    server.script(cached=3)
    events = named_events(send(server, MESSAGES, HELLO, stream=True))
    at_start, at_end = events[0]["message"]["usage"], events[-2]["usage"]
    total = len(server.seen()["generations"][0]["prompt"])
    for usage in (at_start, at_end):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (total - 3, 3)

    warmed = body_of(send(server, MESSAGES, HELLO, max_tokens=0))
    assert (warmed["content"], warmed["stop_reason"]) == ([], "max_tokens")
    server.script(context=total + 2)
    assert (
        body_of(send(server, MESSAGES, HELLO, max_tokens=100))["stop_reason"]
        == "model_context_window_exceeded"
    )
    message = send(server, MESSAGES, HELLO * 9).json()["error"]["message"]
    assert re.search(rf"prompt is too long: \d+ tokens > {total + 1} maximum", message)
    listed = server.http.get("/v1/models").json()
    assert (listed["has_more"], listed["data"][0]["type"], listed["data"][0]["max_input_tokens"]) == (
        False,
        "model",
        total + 2,
    )
