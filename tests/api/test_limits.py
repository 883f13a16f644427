"""Each limit at ten times its value: the server refuses, under caps on its memory and processor time."""

import json
import resource
import time

import pytest

from tests.api.scripted import HELLO, Scripted, raw_post, with_schema
from tests.serving.cluster import Process

PEAK_BYTES = 700_000_000
CPU_SECONDS = 20


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name} | more}


def answer(schema):
    return {"response_format": with_schema(schema)}


def nested(depth, wrap):
    value = {"type": "string"}
    for _ in range(depth):
        value = wrap(value)
    return value


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


REQUIRED = {"type": "object", "required": list("abcdefghij")}
EITHER = {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 9}]}
PAST_A_LIMIT = {
    "context": (lambda: user("word " * 40960), "maximum context length"),
    "one word": (lambda: user("a" * 4_000_000), "maximum context length"),
    "special tokens": (lambda: user("<|im_end|>a" * 600_000), "maximum context length"),
    "messages": (lambda: {"messages": HELLO * 327680}, "32768"),
    "choices": (lambda: {"n": 640}, "64"),
    "alternatives": (lambda: {"logprobs": True, "top_logprobs": 200}, "20"),
    "held values": (
        lambda: {"n": 64, "logprobs": True, "top_logprobs": 20, "ignore_eos": True},
        "at most 500000",
    ),
    "stops": (lambda: {"stop": ["x"] * 640}, "64"),
    "stop length": (lambda: {"stop": "x" * 2560}, "256"),
    "salt": (lambda: {"cache_salt": "x" * 10240}, "1024"),
    "members": (lambda: {"logit_bias": dict.fromkeys(map(str, range(20480)), 0)}, "2048"),
    "tools": (lambda: {"tools": [tool(f"f{i}") for i in range(5120)]}, "512"),
    "tool name": (lambda: {"tools": [tool("f" * 1280)]}, "128"),
    "tool bytes": (lambda: {"tools": [tool(description="x" * 7_900_000)]}, "1000000"),
    "schema bytes": (lambda: answer({"description": "x" * 1_000_000}), "100000"),
    "schema depth": (lambda: answer(nested(640, lambda inner: {"items": inner})), "nested deeper"),
    "schema length": (lambda: answer({"type": "string", "minLength": 10**7}), "minLength"),
    "schema factor": (lambda: answer({"type": "integer", "multipleOf": 100_003}), "multipleOf"),
    "schema cases": (lambda: answer({"allOf": [EITHER] * 16}), "anyOf"),
    "pattern states": (lambda: answer({"type": "string", "pattern": "^[ab]*a[ab]{19}$"}), "pattern"),
    "pattern repeats": (
        lambda: answer({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}),
        "pattern",
    ),
}


@pytest.fixture
def capped():
    with Scripted() as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (4 * PEAK_BYTES, 4 * PEAK_BYTES))
        yield server
        assert server.chat(max_tokens=1).status_code == 200
        assert Process(server.process, None).memory_bytes("VmHWM") < PEAK_BYTES


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_ten_times_a_limit_is_refused(capped, limit):
    make, cause = PAST_A_LIMIT[limit]
    response = capped.chat(**make())
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_ten_times_the_largest_body_is_refused_unread(capped):
    with capped.connect(
        b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 640000000\r\n\r\n"
    ) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_counting_has_a_limit_of_its_own(capped):
    assert capped.http.post("/tokenize", json={"prompt": "a" * 40_000}).json()["count"] > 4096
    assert capped.http.post("/tokenize", json={"prompt": "\x7f" * 7_900_000}).status_code == 400
    assert capped.http.post("/detokenize", content=json.dumps({"tokens": [5] * 2_500_000})).status_code == 400


@pytest.mark.parametrize(
    "schema",
    [
        nested(5, lambda inner: REQUIRED | {"additionalProperties": inner}),
        {"type": "string", "pattern": r"^(\w+ ?){20,50}$"},
    ],
    ids=["nested objects", "repeated words"],
)
def test_a_small_schema_with_many_meanings_compiles(capped, schema):
    assert capped.chat(**answer(schema), max_tokens=20).status_code == 200


def test_a_template_that_runs_on_is_stopped(tmp_path):
    loops = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"
    path = tmp_path / "slow.jinja"
    path.write_text("{% for m in messages %}{{ m.content }}{% endfor %}{% if slow %}" + loops + "{% endif %}")
    with Scripted(chat_template=path) as server:
        slow = {"chat_template_kwargs": {"slow": True}}
        assert "2 s" in server.chat(**slow).json()["error"]["message"]

        # Each would use its whole budget, if the work went on after its client had left.
        process = Process(server.process, None)
        before_s = process.cpu_s()
        for _ in range(20):
            with server.connect(raw_post("/v1/chat/completions", messages=HELLO, **slow)):
                time.sleep(0.05)
        assert server.chat().status_code == 200
        assert process.cpu_s() - before_s < 10
