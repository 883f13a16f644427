"""Makes requests for every route by spoiling good ones, and judges the answers."""

import copy
import http.client
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]+$"},
        "days": {"anyOf": [{"$ref": "#/$defs/few"}, {"type": "null"}]},
    },
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"few": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 3}},
}
FUNCTION = {"name": "weather", "description": "Forecasts", "parameters": SCHEMA, "strict": False}
SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "seed": 1,
    "stream": False,
    "priority": 0,
    "cache_salt": "a",
}
DATA_URL = "data:text/plain;base64,YQ=="
CHAT = SAMPLING | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "file", "file": {"file_data": DATA_URL}}]},
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "a"}'}}]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "max_tokens": 2, "n": 1, "stop": ["x"], "logprobs": True, "top_logprobs": 2, "logit_bias": {"5": 1},
    "chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "low",
}  # fmt: skip
MESSAGE = SAMPLING | {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "a"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [{"type": "tool_reference", "tool_name": "later"}]}]},
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA}, {"name": "later", "input_schema": SCHEMA, "defer_loading": True}],
    "tool_choice": {"type": "auto"}, "thinking": {"type": "enabled"}, "max_tokens": 2, "stop_sequences": ["x"],
}  # fmt: skip
RESPONSE = SAMPLING | {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_file", "file_data": DATA_URL}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "function", "name": "later"}]},
    ],
    "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function"} | FUNCTION]}, {"type": "custom", "name": "patch"}, {"type": "tool_search", "execution": "client"}],
    "tool_choice": "auto", "reasoning": {"effort": "low"}, "max_output_tokens": 2,
}  # fmt: skip
ANSWER = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
CUT = {"truncate_prompt_tokens": 8, "truncation_side": "left"}
LINE = {
    "custom_id": "1",
    "method": "POST",
    "url": "/v1/completions",
    "body": {"prompt": "a", "max_tokens": 1},
}
LIFETIME = {"anchor": "created_at", "seconds": 3600}
BODIES: list[tuple[str, Any]] = [
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}, "response_format": {"type": "json_schema", "json_schema": ANSWER}}),
    ("/v1/completions", SAMPLING | {"prompt": [[1, 2], [3]], "max_tokens": 2, "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 2, "stream": True, "stop": "x", "presence_penalty": 1}),
    ("/v1/responses", RESPONSE),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 2, "stream": True, "text": {"format": ANSWER}}),
    ("/v1/messages", MESSAGE),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": True}),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [1, 200, 3]}),
    ("/v1/embeddings", CUT | {"input": ["mill", [2, 5, 3]], "dimensions": 4, "encoding_format": "base64"}),
    ("/v1/rerank", CUT | {"query": "mill", "documents": ["race", {"text": "a"}], "top_n": 1, "max_tokens_per_doc": 3}),
    ("/v1/batches", {"input_file_id": "FILE", "endpoint": "/v1/completions", "completion_window": "24h", "metadata": {"a": "b"}, "output_expires_after": LIFETIME}),
    ("/v1/files", LINE),
    ("/models/add", {"model": "absent.gguf", "quantize": "f16", "truncate_embeddings": True}),
    ("/models/remove", {"model": "absent"}),
]  # fmt: skip
WITHOUT_BODIES = [
    *(("GET", path) for path in ["/", "/health", "/v1/models", "/v1/models/absent", "/cluster", "/cluster.toml", "/metrics"]),
    *(("GET", path) for path in ["/v1/files?limit=2", "/v1/files/FILE", "/v1/files/FILE/content", "/v1/batches", "/v1/batches/BATCH"]),
    ("DELETE", "/v1/files/FILE"),
    ("POST", "/v1/batches/BATCH/cancel"),
]  # fmt: skip
JUNK: list[Any] = [
    None, True, False, 0, 1, -1, 3, 0.5, 2**31, -(2**63), 2**64, 1e308, "", " ", "a", "\0", "é🙂", "\ud800", "%s{}", "(", "#", "{", "x" * 300,
    "<|im_end|>", "<tool_call>", "null", "none", "required", "assistant", "object", "array", [], [None], [[]], [""], [0], [{}], {}, {"": ""}, {"type": None},
]  # fmt: skip
METHODS = ["GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS", "PATCH"]
PATH_ENDS = [
    "/",
    "//",
    "/..",
    "/%",
    "/%ff",
    "/%00",
    "/x/y/z",
    "?",
    "?model=%ff",
    "?limit=nan",
    "?limit=1e99",
    "?after=%00",
    "?order=up",
    "?purpose=%c0",
]
HEADERS = [
    "Content-Type",
    "Authorization",
    "x-api-key",
    "Origin",
    "Content-Encoding",
    "Accept",
    "Sec-Fetch-Site",
    "Host",
]
HEADER_VALUES = [
    "",
    "a",
    "Basic =",
    "Bearer",
    "gzip",
    "multipart/form-data",
    'multipart/form-data; boundary="',
    "\xff",
    "[",
]


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container within `value`, with each of its keys or indexes."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


KNOWN = [(key, holder[key]) for holder, key in places([body for _, body in BODIES])]


def spoil_json(chance: random.Random, good: Any) -> Any:
    root = [copy.deepcopy(good)]
    for _ in range(chance.choice([0, 1, 1, 1, 2, 3, 6])):
        holder, key = chance.choice(list(places(root)))
        other_key, other = copy.deepcopy(chance.choice(KNOWN))
        match chance.randrange(6):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[str(other_key)] = other
            case 2:
                holder[key] = chance.choice([other, [holder[key]] * 2, json.dumps(holder[key])])
            case _:
                holder[key] = copy.deepcopy(chance.choice(JUNK))
    return root[0]


def spoil_bytes(chance: random.Random, data: bytes) -> bytes:
    start = chance.randrange(len(data) + 1)
    end = chance.choice([start, start + 1, start + 9, len(data)])
    return (
        data[:start]
        + chance.choice([b"", b"\xff", b"\0", b'"', b"\\", b"\r\n", b"--", b"[" * 99])
        + data[end:]
    )


def as_form(content: bytes) -> bytes:
    parts = [
        (b'"purpose"', b"batch"),
        (b'"expires_after[anchor]"', b"created_at"),
        (b'"expires_after[seconds]"', b"3600"),
    ]
    parts.append((b'"file"; filename="in.jsonl"', content))
    return (
        b"".join(b"--cut\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n" % part for part in parts)
        + b"--cut--\r\n"
    )


@dataclass
class Request:
    route: str  # Before it was spoiled.
    method: str
    path: str
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class Sweep:
    """Sends seeded requests to the server at `address`, one at a time."""

    def __init__(self, address: str, seed: int) -> None:
        self.chance = random.Random(seed)
        self.connection = http.client.HTTPConnection(address, timeout=60)
        self.latest = {"file": "file-none", "batch": "batch_none"}
        self.answers: Counter[tuple[str, int]] = Counter()  # By route and status.

    def make(self) -> Request:
        chance = self.chance
        if chance.random() < 0.8:
            path, good = chance.choice(BODIES)
            request = Request(f"POST {path}", "POST", path, json.dumps(spoil_json(chance, good)).encode())
            if path == "/v1/files":
                request.body, request.headers = (
                    as_form(request.body),
                    {"Content-Type": "multipart/form-data; boundary=cut"},
                )
            if chance.random() < 0.15:
                request.body = spoil_bytes(chance, request.body)
        else:
            method, path = chance.choice(WITHOUT_BODIES)
            request = Request(f"{method} {path}", method, path)
        odds = 0.03 if request.body else 0.3
        if chance.random() < odds:
            request.method = chance.choice(METHODS)
        if chance.random() < odds:
            request.path += chance.choice(PATH_ENDS)
        if chance.random() < odds:
            request.headers[chance.choice(HEADERS)] = chance.choice(HEADER_VALUES)
        request.path = request.path.replace("FILE", self.latest["file"]).replace(
            "BATCH", self.latest["batch"]
        )
        request.body = request.body.replace(b"FILE", self.latest["file"].encode())
        return request

    def send_one(self) -> None:
        """Raises if the server fails, hangs up, hangs or refuses without a message."""
        request = self.make()
        try:
            self.connection.request(request.method, request.path, request.body, request.headers)
            response = self.connection.getresponse()
            text = response.read().decode(errors="strict" if "/content" not in request.path else "replace")
            assert response.status < 500 and '"server_error"' not in text and '"api_error"' not in text, text
            reply = json.loads(text) if text and "json" in response.headers["Content-Type"] else {}
            assert response.status == 200 or request.method == "HEAD" or reply["error"]["message"], text
        except Exception as failure:
            failure.add_note(repr(request))
            raise
        self.answers[request.route, response.status] += 1
        if request.method == "POST" and reply.get("object") in self.latest:
            self.latest[reply["object"]] = reply["id"]
