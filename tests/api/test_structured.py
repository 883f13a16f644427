"""JSON schemas and tool calls. Under a grammar the scripted Service picks allowed tokens at random."""

import datetime
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests import checkpoints
from tests.api.scripted import HELLO, MODEL, Scripted, with_schema

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich \\"}"}}\n</tool_call>'
# A template of each style: how its model calls `weather`, and how the template writes a call.
STYLES = {
    "tagged": (
        TAGGED,
        '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>',
    ),
    "listed": (
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Zürich \\"}"}}]',
        "[TOOL_CALLS][{{ f | tojson }}]",
    ),
    "bare": (
        '{"name": "weather", "parameters": {"city": "Zürich \\"}"}}',
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    ),
}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = Field(max_length=2)


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=12)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    friend: "Owner | None"


SCHEMAS = [
    Owner.model_json_schema(),
    {"type": "array", "items": {"type": "number", "minimum": -1.5, "maximum": 20}, "minItems": 2},
    {"type": "object", "required": ["undescribed"]},
    {"type": "string", "pattern": "^[a-z]{3}-[0-9]+$"},
    {"type": "string", "pattern": "^.{2}[^a]\\d$"},
    {"type": "string", "pattern": r"^(a+b)?1(\.\d+)?Z$"},
    {"type": "string", "format": "email"},
    {"enum": ["é\n", 1, None, {"a": []}]},
]


def template_for(call, folder):
    path = folder / "template.jinja"
    path.write_text(
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
        "{% for f in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}{% endfor %}"
    )
    return path


@pytest.fixture(scope="module", params=STYLES)
def styled(request, tmp_path_factory):
    reply, call = STYLES[request.param]
    with Scripted(chat_template=template_for(call, tmp_path_factory.mktemp("style"))) as server:
        yield server, reply


def ask(server, stream, **request):
    request = {"model": MODEL, "messages": HELLO, "tools": TOOLS} | request
    if not stream:
        return server.openai.chat.completions.create(**request).choices[0]
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []
    ]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_reply_that_ends_validates(server, schema):
    choices = server.chat(response_format=with_schema(schema), n=40, seed=1).json()["choices"]
    assert all(choice["finish_reason"] == "stop" for choice in choices)
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    assert len({choice["message"]["content"] for choice in choices}) > 2


def test_dates_and_times_exist(server):
    kind = TypeAdapter(tuple[datetime.date, datetime.datetime, datetime.time])
    schema = with_schema(kind.json_schema())
    choices = server.chat(response_format=schema, n=64, seed=1).json()["choices"]
    assert len({kind.validate_json(choice["message"]["content"]) for choice in choices}) == 64
    for day, exists in {
        "2024-02-29": True,
        "2000-02-29": True,
        "1900-02-29": False,
        "2025-04-31": False,
        "0000-01-01": False,
    }.items():
        server.script(reply=f'"{day}"')
        reply = server.chat(response_format=with_schema({"type": "string", "format": "date"})).json()
        assert (day in reply["choices"][0]["message"]["content"]) == exists


def test_json_mode_gives_an_object(server):
    choices = server.chat(response_format={"type": "json_object"}, n=20, seed=1).json()["choices"]
    objects = [json.loads(choice["message"]["content"]) for choice in choices]
    assert all(isinstance(one, dict) for one in objects) and any(objects)


def test_the_parse_helper(server):
    reply = server.openai.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Owner, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Owner)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": {"not": {"type": "string"}}}, "#/items: the keyword 'not'"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 3}]}, "oneOf"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "no value fits"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "circle"),
        ({"type": "wizard"}, "wizard"),
        ({"type": "string", "pattern": "("}, "refused"),
        ({"type": "string", "minLength": 10**9}, "at most"),
        ({"description": "x" * 200_000}, "the limit is 100000"),
    ],
    ids=range(11),
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, cause):
    response = server.chat(response_format=with_schema(schema))
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_read_in_each_style(styled, stream):
    server, reply = styled
    server.script(reply=reply)
    choice = ask(server, stream)
    assert calls(choice) == [("weather", {"city": 'Zürich "}'})]
    assert choice.finish_reason == "tool_calls" and not choice.message.content

    for text in ["Just words.\n", reply.replace("weather", "unknown"), reply[:12]]:
        server.script(reply=text)
        choice = ask(server, stream)
        assert (calls(choice), choice.message.content, choice.finish_reason) == ([], text, "stop")


def test_forced_calls_follow_their_schemas(styled):
    server, _ = styled
    server.script()
    named = {"type": "function", "function": {"name": "weather"}}
    for tool_choice, expected in [("required", {"weather", "time"}), (named, {"weather"})]:
        reply = server.openai.chat.completions.create(
            model=MODEL, messages=HELLO, tools=TOOLS, tool_choice=tool_choice, n=20, seed=1
        )
        assert {(choice.finish_reason, choice.message.content) for choice in reply.choices} == {
            ("tool_calls", None)
        }
        made = [call for choice in reply.choices for call in calls(choice)]
        assert {name for name, _ in made} == expected
        for name, arguments in made:
            jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


def test_a_strict_tool_binds_its_arguments_but_not_the_text(styled):
    server, reply = styled
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    server.script(reply="Just\twords.")
    assert ask(server, False, tools=strict).message.content == "Just\twords."
    server.script(reply=reply.replace("city", "town"))
    assert list(calls(ask(server, False, tools=strict, seed=1, parallel_tool_calls=False))[0][1]) == ["city"]


@pytest.mark.parametrize(
    ("more", "names"), [({}, ["city"]), ({"additionalProperties": True}, ["city", "other"])]
)
def test_a_forced_call_has_only_named_arguments_unless_its_schema_asks(server, more, names):
    parameters = {"type": "object", "properties": CITY["properties"]} | more
    server.script(reply='<tool_call>\n{"name": "f", "arguments": {"city": "Oslo", "other": 1}}\n</tool_call>')
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert list(calls(ask(server, False, tools=tools, tool_choice="required", seed=1))[0][1]) == names


def test_tools_beside_a_response_format_allow_either(server):
    choices = server.chat(tools=TOOLS, response_format=with_schema({"type": "boolean"}), n=30, seed=1).json()[
        "choices"
    ]
    assert {choice["message"]["content"] for choice in choices} == {None, "true", "false"}


@pytest.mark.parametrize("stream", [False, True])
def test_text_and_several_calls(server, stream):
    server.script(reply=f"Let me look.\n{TAGGED}\n{TAGGED}")
    choice = ask(server, stream)
    assert choice.message.content == "Let me look."
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert len(calls(ask(server, stream, parallel_tool_calls=False))) == 1
    assert calls(ask(server, stream, tool_choice="none")) == []


def test_a_template_that_knows_no_tools_is_told_of_them_and_of_results(server):
    server.script(reply=TAGGED)
    message = ask(server, False).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    ask(server, False, messages=[*HELLO, message, result])
    prompt = checkpoints.tokenizer("qwen3").decode(server.seen()["generations"][-1]["prompt"], False)
    assert json.dumps(TOOLS[0]["function"]) in prompt and TAGGED in prompt
    assert "user\n<tool_response>\nSunny\n</tool_response>" in prompt


def test_langchain(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=f"{server.url}/v1", api_key="none", seed=1, stream_usage=True)
    assert "".join(chunk.content for chunk in model.stream("Hi")) == "Hello there."
    assert isinstance(model.with_structured_output(Cat).invoke("A cat"), Cat)
    assert isinstance(model.with_structured_output(Cat, method="function_calling").invoke("A cat"), Cat)
    server.script(reply=TAGGED)
    assert model.bind_tools(TOOLS).invoke("Hi").tool_calls[0]["args"] == {"city": 'Zürich "}'}
