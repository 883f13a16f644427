"""Asks the same question in each protocol, and reads the reply as a thought, text and calls."""

import json
from dataclasses import dataclass, field

from tests.api.scripted import HELLO, chunks


@dataclass
class Reply:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # Pairs of a name and its arguments.
    argument_pieces: int = field(default=0, compare=False)

    def add_arguments(self, piece):
        self.calls[-1][1] += piece
        self.argument_pieces += 1

    def parsed(self):
        self.calls = [(name, json.loads(arguments)) for name, arguments in self.calls]
        return self


def named_events(response):
    assert response.status_code == 200, response.text
    *blocks, rest = response.content.decode().split("\n\n")
    events = [json.loads(block.split("\ndata: ")[1]) for block in blocks]
    assert rest == "" and [f"event: {event['type']}" for event in events] == [
        b.split("\n")[0] for b in blocks
    ]
    return events


def body_of(response):
    assert response.status_code == 200, response.text
    return response.json()


def chat(server, functions, stream, **more):
    tools = [{"type": "function", "function": function} for function in functions]
    response = server.chat(tools=tools, stream=stream, **more)
    reply = Reply()
    for choice in (part["choices"][0] for part in (chunks(response) if stream else [body_of(response)])):
        delta = choice["delta" if stream else "message"]
        reply.thought += delta.get("reasoning_content") or ""
        reply.text += delta.get("content") or ""
        for call in delta.get("tool_calls") or []:
            if "id" in call:
                reply.calls.append([call["function"]["name"], ""])
            reply.add_arguments(call["function"]["arguments"])
    return reply.parsed()


def responses(server, functions, stream, **more):
    tools = [{"type": "function"} | function for function in functions]
    response = server.http.post(
        "/v1/responses", json={"input": HELLO, "tools": tools, "stream": stream} | more
    )
    events = named_events(response) if stream else []
    whole = Reply()
    for item in (events[-1]["response"] if stream else body_of(response))["output"]:
        if item["type"] == "function_call":
            whole.calls.append([item["name"], item["arguments"]])
        elif item["type"] == "reasoning":
            whole.thought += item["content"][0]["text"]
        else:
            whole.text += item["content"][0]["text"]
    reply = Reply()
    for number, event in enumerate(events):
        assert event["sequence_number"] == number
        kind = event["type"].removeprefix("response.")
        reply.thought += event["delta"] if kind == "reasoning_text.delta" else ""
        reply.text += event["delta"] if kind == "output_text.delta" else ""
        if kind == "output_item.added" and event["item"]["type"] == "function_call":
            reply.calls.append([event["item"]["name"], ""])
        if kind == "function_call_arguments.delta":
            reply.add_arguments(event["delta"])
    assert not stream or reply == whole
    return (reply if stream else whole).parsed()


def messages(server, functions, stream, **more):
    tools = [
        {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]}
        for one in functions
    ]
    body = {"messages": HELLO, "max_tokens": 32000, "tools": tools, "stream": stream}
    response = server.http.post("/v1/messages", json=body | more)
    if stream:
        parts = [event.get("content_block") or event.get("delta", {}) for event in named_events(response)]
    else:
        parts = body_of(response)["content"]
    reply = Reply()
    for part in parts:
        reply.thought += part.get("thinking", "")
        reply.text += part.get("text", "")
        if "name" in part:
            reply.calls.append([part["name"], "" if stream else json.dumps(part["input"])])
        if "partial_json" in part:
            reply.add_arguments(part["partial_json"])
    return reply.parsed()


PROTOCOLS = [chat, responses, messages]
