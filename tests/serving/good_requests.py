"""A good request or two for every route, which use as many of its parameters as they can."""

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
        {
            "role": "user",
            "content": [{"type": "text", "text": "Hi"}, {"type": "file", "file": {"file_data": DATA_URL}}],
        },
        {
            "role": "assistant",
            "reasoning_content": "Hm",
            "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "a"}'}}
            ],
        },
        {
            "role": "tool",
            "tool_call_id": "1",
            "content": [{"type": "image_url", "image_url": {"url": "data:,"}}],
        },
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "max_tokens": 2,
    "n": 1,
    "stop": ["x"],
    "logprobs": True,
    "top_logprobs": 2,
    "logit_bias": {"5": 1},
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "low",
}
MESSAGE = SAMPLING | {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "1",
                    "is_error": True,
                    "content": [{"type": "tool_reference", "tool_name": "later"}],
                }
            ],
        },
    ],
    "tools": [
        {"name": "weather", "input_schema": SCHEMA},
        {"name": "later", "input_schema": SCHEMA, "defer_loading": True},
    ],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "max_tokens": 2,
    "stop_sequences": ["x"],
}
RESPONSE = SAMPLING | {
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_file", "file_data": DATA_URL}],
        },
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "function", "name": "later"}]},
    ],
    "tools": [
        {"type": "namespace", "name": "sky", "tools": [{"type": "function"} | FUNCTION]},
        {"type": "custom", "name": "patch"},
        {"type": "tool_search", "execution": "client"},
    ],
    "tool_choice": "auto",
    "reasoning": {"effort": "low"},
    "max_output_tokens": 2,
}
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
    (
        "/v1/chat/completions",
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 2,
            "stream": True,
            "stream_options": {"include_usage": True},
            "response_format": {"type": "json_schema", "json_schema": ANSWER},
        },
    ),
    ("/v1/completions", SAMPLING | {"prompt": [[1, 2], [3]], "max_tokens": 2, "echo": True, "logprobs": 1}),
    (
        "/v1/completions",
        {"prompt": "Hi", "max_tokens": 2, "stream": True, "stop": "x", "presence_penalty": 1},
    ),
    ("/v1/responses", RESPONSE),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 2, "stream": True, "text": {"format": ANSWER}}),
    ("/v1/messages", MESSAGE),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": True}),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [1, 200, 3]}),
    ("/v1/embeddings", CUT | {"input": ["mill", [2, 5, 3]], "dimensions": 4, "encoding_format": "base64"}),
    (
        "/v1/rerank",
        CUT | {"query": "mill", "documents": ["race", {"text": "a"}], "top_n": 1, "max_tokens_per_doc": 3},
    ),
    (
        "/v1/batches",
        {
            "input_file_id": "FILE",
            "endpoint": "/v1/completions",
            "completion_window": "24h",
            "metadata": {"a": "b"},
            "output_expires_after": LIFETIME,
        },
    ),
    ("/v1/files", LINE),
    ("/models/add", {"model": "absent.gguf", "quantize": "f16", "truncate_embeddings": True}),
    ("/models/remove", {"model": "absent"}),
    ("/workers/drain", {"worker": "absent"}),
    ("/conversations/clear", {}),
]
WITHOUT_BODIES = [
    *(
        ("GET", path)
        for path in [
            "/",
            "/health",
            "/v1/models",
            "/v1/models/absent",
            "/cluster",
            "/cluster.toml",
            "/metrics",
            "/requests",
        ]
    ),
    *(
        ("GET", path)
        for path in [
            "/v1/files?limit=2",
            "/v1/files/FILE",
            "/v1/files/FILE/content",
            "/v1/batches",
            "/v1/batches/BATCH",
        ]
    ),
    ("DELETE", "/v1/files/FILE"),
    ("DELETE", "/requests/absent"),
    ("POST", "/v1/batches/BATCH/cancel"),
]
