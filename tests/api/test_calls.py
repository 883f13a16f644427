"""A call that is valid for its schema arrives as the model wrote it, whatever its template."""

import itertools
import json
import os

import jsonschema
import pytest

from tests.api import template_replies as replies
from tests.api.protocols import PROTOCOLS, Reply, chat
from tests.api.random_calls import random_call
from tests.api.scripted import HELLO, Scripted
from tests.api.test_templates import ADDED, CONTROL
from tests.scripted_model import write_model

CALLS_PER_TEMPLATE = int(os.environ.get("MILLRACE_CALLS_PER_TEMPLATE", "12"))
TEXT = {"type": "string"}


def serve(name, folder):
    source = (replies.FOLDER / f"{name}.jinja").read_text() + "{# <|flush|> #}" * ("Solar" in name)
    write_model(
        folder / "model.gguf", source, *(sorted(set(kind.findall(source))) for kind in (CONTROL, ADDED))
    )
    return Scripted(folder / "model.gguf")


def function(schema, **more):
    return {"name": "act", "description": "Does it.", "parameters": schema} | more


def exactly(calls):
    """Unlike Python's own values, this tells True from 1."""
    return json.dumps(calls, sort_keys=True)


@pytest.mark.parametrize("name", [name for name in replies.NAMES if name != replies.NO_CALLS])
def test_generated_calls_come_back_unchanged(name, tmp_path):
    nests = name == "MiniMax-M3"
    with serve(name, tmp_path) as server:
        for number in range(CALLS_PER_TEMPLATE):
            schema, arguments = random_call(f"{name} {number}", nests)
            jsonschema.validate(arguments, schema)
            calls = [("act", arguments)]
            reply = replies.reply_of(name, [function({"type": "object", "properties": {}})], calls)
            server.script(reply=reply, context=32000)
            # A strict tool's schema is enforced, and must not get in the way of a call that fits it.
            strict = number % 3 == 2 and not nests
            protocol = chat if strict else PROTOCOLS[number // 3 % 3]
            came = protocol(server, [function(schema, strict=strict)], number % 2 == 0).calls
            assert exactly(came) == exactly(calls), (number, reply)
            assert server.seen()["redraws"] == 0


def calls_in(server, reply, schema, **more):
    """The arguments of each call, which must be the same streamed and whole."""
    server.script(reply=reply, context=32000)
    streamed, whole = (chat(server, [function(schema, **more)], stream) for stream in (True, False))
    assert streamed == whole
    return [arguments for _, arguments in whole.calls]


def in_qwen(*parameters):
    return f"Fine.\n</think>\n\n<tool_call>\n<function=act>\n{''.join(parameters)}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serve("Qwen3.5-4B", tmp_path_factory.mktemp("qwen")) as server:
        yield server


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "first",
    [
        "<parameter=command>\nrm draft.txt</parameter>\n",
        "<parameter=command>rm draft.txt</parameter>\n",
        "<parameter=command>rm draft.txt</parameter>",
        "<parameter=command>\nrm draft.txt\n</parameter>",
    ],
)
def test_line_breaks_around_a_value_may_be_missing(qwen, first, strict):
    schema = {"type": "object", "properties": {"command": TEXT, "reason": TEXT}, "required": ["command"]}
    reply = in_qwen(first, "<parameter=reason>\ntidy up</parameter>\n")
    assert calls_in(qwen, reply, schema, strict=strict) == [{"command": "rm draft.txt", "reason": "tidy up"}]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("None", {"type": ["string", "null"]}, None),
        ("null", {"type": ["string", "null"]}, None),
        ("None", TEXT, "None"),
        ("True", {"type": "boolean"}, True),
        ("5", {"type": ["string", "integer"]}, 5),
        ("5.5", {"type": ["string", "integer"]}, "5.5"),
        (" 5", {"type": ["string", "integer"]}, " 5"),
        (" 5 ", {"type": "integer"}, 5),
        ("3", {"anyOf": [TEXT, {"type": "integer", "minimum": 4}]}, "3"),
        ("1", {"enum": ["1", 2]}, "1"),
        ('["a"]', {"anyOf": [TEXT, {"type": "array", "items": {"type": "integer"}}]}, '["a"]'),
        ("['a', None]", {"type": ["array", "null"]}, ["a", None]),
        ("12", {"type": "string", "required": True, "pattern": "(?<=x)", "not": {"const": "x"}}, "12"),
        ("a</parameter>b</parameter>\nc", TEXT, "a</parameter>b</parameter>\nc"),
        ("<think> and </tool_call>", TEXT, "<think> and </tool_call>"),
        ('["</parameter></function>"]', {"type": "array"}, ["</parameter></function>"]),
        ("many", {"type": "integer"}, "many"),  # The client's own check then tells the model what is wrong.
    ],
)
def test_a_text_gets_the_type_that_its_schema_gives_it(qwen, text, schema, value):
    reply = in_qwen(f"<parameter=a>\n{text}\n</parameter>\n")
    assert exactly(calls_in(qwen, reply, {"type": "object", "properties": {"a": schema}})) == exactly(
        [{"a": value}]
    )


@pytest.mark.parametrize(("kind", "value"), [("label", "5"), ("count", 5)])
def test_a_later_argument_can_decide_the_type_of_an_earlier_one(qwen, kind, value):
    branches = [
        {"properties": {"kind": {"const": "count"}, "value": {"type": "integer"}}},
        {"properties": {"kind": {"const": "label"}, "value": TEXT}},
    ]
    reply = in_qwen("<parameter=value>\n5\n</parameter>\n", f"<parameter=kind>\n{kind}\n</parameter>\n")
    assert calls_in(qwen, reply, {"type": "object", "anyOf": branches}) == [{"value": value, "kind": kind}]


def test_a_long_string_is_streamed_as_it_is_written(qwen):
    qwen.script(reply=in_qwen(f"<parameter=content>\n{'[1, 2] ' * 40}\n</parameter>\n"))
    assert (
        chat(qwen, [function({"type": "object", "properties": {"content": TEXT}})], True).argument_pieces
        > 100
    )


@pytest.mark.parametrize("name", ["deepseek-ai-DeepSeek-V3.2", "Kimi-K3", "LFM2.5-Instruct"])
@pytest.mark.parametrize("value", ["5", 5])
def test_markup_that_names_the_type_decides_between_two_that_fit(name, value, tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": ["string", "integer"]}}}
    with serve(name, tmp_path) as server:
        assert calls_in(
            server, replies.reply_of(name, [function(schema)], [("act", {"a": value})]), schema
        ) == [{"a": value}]


def test_a_call_in_python_may_have_line_breaks_inside_its_quotes(tmp_path):
    reply = "<|tool_call_start|>[act(a='one\ntwo')]<|tool_call_end|>"
    with serve("LFM2.5-Instruct", tmp_path) as server:
        schema = {"type": "object", "properties": {"a": TEXT}}
        assert calls_in(server, reply, schema, strict=True) == [{"a": "one\ntwo"}]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("ByteDance-Seed-OSS", b">['x', None]<"),
        ("openbmb-MiniCPM5-1B", b">['x', None]<"),
        ("google-gemma-4-31B-it", b",None]"),
    ],
)
def test_a_call_goes_back_into_the_prompt_as_transformers_writes_it(name, written, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "act", "arguments": '{"a": ["x", null]}'}}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
    ]
    with serve(name, tmp_path) as server:
        prompt = server.prompt_of(server.chat(messages=history, max_tokens=1))
    assert written in bytes(token for token in prompt if token < 256)


def test_a_marker_may_stand_in_a_json_string(tmp_path):
    schema, arguments = {"type": "object", "properties": {"a": TEXT}}, {"a": "It ends at </think>."}
    name = "Qwen-Qwen3-0.6B"
    with serve(name, tmp_path) as server:
        assert calls_in(server, replies.reply_of(name, [function(schema)], [("act", arguments)]), schema) == [
            arguments
        ]


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "GLM-4.7-Flash", "MiniMax-M2", "deepseek-ai-DeepSeek-V3.2"]
)
def test_calls_that_end_an_unclosed_thought_are_made_and_drafts_are_not(name, tmp_path):
    whole = replies.reply_of(name)
    thinking = whole[: whole.index("</think>")]
    calls = whole.partition(replies.TEXT)[2].strip()
    strict = [one | {"strict": True} for one in replies.FUNCTIONS]
    with serve(name, tmp_path) as server:
        for protocol, stream in itertools.product(PROTOCOLS, [True, False]):
            server.script(reply=thinking + calls, context=32000)
            assert protocol(server, replies.FUNCTIONS, stream) == Reply(replies.THOUGHT, "", replies.CALLS)
            for rest in [f"{calls} That was a draft.", calls[:-30]]:
                server.script(reply=thinking + rest, context=32000)
                reply = protocol(server, replies.FUNCTIONS, stream)
                assert reply.calls == [] and reply.thought.endswith(rest.strip())
        server.script(reply=thinking + calls, context=32000)
        assert chat(server, strict, True).calls == replies.CALLS
        server.script(reply=thinking + calls.replace("13", "99"), context=32000)
        assert chat(server, strict, True).calls == []
