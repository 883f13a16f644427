"""Chat prompts are what transformers renders. The models' real templates come from the trl package."""

import copy
import json
import shutil

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests import checkpoints
from tests.api.scripted import HELLO, ROOT, Scripted

TEMPLATES = ROOT / "build" / "deps" / "trl" / "trl" / "chat_templates"
WITHOUT_TOOLS = ["smollm2", "qwen2", "llama3", "mistral", "mistral_v2"]
WITH_TOOLS = [
    "qwen2_5",
    "qwen3",
    "qwen3_instruct_2507",
    "qwen3_thinking_2507",
    "llama3_1",
    "llama3_2",
]

PLACE = {
    "city": {"type": "string", "description": "Zürich <b> & 'so' on"},
    "days": {"type": "number", "default": 1.0},
}
WEATHER = {
    "name": "weather",
    "description": "The weather.",
    "parameters": {"type": "object", "properties": PLACE, "required": []},
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {
    "id": "abcdef123",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "水", "days": 0.00001}},
}
SYSTEM = [{"role": "system", "content": " Be brief.\u00a0\n"}]
TURNS = [
    *HELLO,
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi! "},
    {"role": "user", "content": "{{ é }} 🙂"},
]
ROUND_TRIP = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": '{"sky": "clear"}'},
]


@pytest.fixture(scope="module")
def tokenizer():
    return checkpoints.tokenizer("qwen3")


def expected(template, messages, tools=None, **variables):
    tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    options = {"tools": tools, "chat_template": template, "add_generation_prompt": True}
    return render_jinja_template([messages], **options, **tokens, **variables)[0][0]


def rendered(server, tokenizer, messages, tools=None, **variables):
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    response = server.chat(messages=messages, tools=tools, chat_template_kwargs=variables, max_tokens=1)
    return tokenizer.decode(server.prompt_of(response), skip_special_tokens=False)


@pytest.mark.parametrize("name", WITHOUT_TOOLS + WITH_TOOLS)
def test_real_templates(name, tokenizer):
    path = TEMPLATES / f"{name}.jinja"
    cases = [(HELLO, None), (SYSTEM + TURNS, None)]
    if name in WITH_TOOLS:
        cases += [(TURNS, TOOLS), (SYSTEM + ROUND_TRIP, TOOLS)]
    with Scripted(chat_template=path) as server:
        for messages, tools in cases:
            for variables in ({}, {"enable_thinking": False}):
                prompt = rendered(server, tokenizer, messages, tools, **variables)
                assert prompt == expected(path.read_text(), messages, tools, **variables)


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_built_in_formats_match_the_real_templates(name, tokenizer):
    real = expected((TEMPLATES / f"{name}.jinja").read_text(), SYSTEM + TURNS)
    with Scripted(chat_template=name) as server:
        assert rendered(server, tokenizer, SYSTEM + TURNS) == real.removeprefix("<|endoftext|>")


def test_the_built_in_llama2_format(tokenizer):
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Hi"},
        *HELLO,
    ]
    with Scripted(chat_template="Llama2") as server:
        prompt = rendered(server, tokenizer, messages)
    assert (
        prompt == "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHello [/INST] Hi <|endoftext|>[INST] Hello [/INST]"
    )


@pytest.mark.parametrize("model", ["llama", "mistral", "llama-linear"])
def test_a_models_own_template_gives_its_token_ids(model):
    prompt = expected(checkpoints.CHAT_TEMPLATE, TURNS)
    with Scripted(model) as server:
        ids = server.prompt_of(server.chat(messages=TURNS))
    assert ids == checkpoints.tokenizer(model).encode(prompt, add_special_tokens=False).ids


def test_a_base_model_chats_in_the_plain_format():
    with Scripted("gpt2") as server:
        server.script(reply=" Hi.\nUser: And then")
        response = server.chat(messages=[{"role": "system", "content": "Be brief."}, *HELLO])
        assert (
            checkpoints.tokenizer("gpt2").decode(server.prompt_of(response))
            == "Be brief.\n\nUser: Hello\nAssistant:"
        )
        assert response.json()["choices"][0]["message"]["content"] == "Hi."


def test_a_template_saved_on_windows(tmp_path, tokenizer):
    source = "{% for m in messages %}\n  {{ m.content }}\n{% endfor %}\né:"
    path = tmp_path / "saved on windows.jinja"
    path.write_text(source, encoding="utf-8-sig", newline="\r\n")
    with Scripted(chat_template=path) as server:
        assert rendered(server, tokenizer, HELLO) == expected(source, HELLO)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n{% include 'other' %}", "Unknown statement: include"),
        ("\n\n{{ messages | wordwrap }}", "line 3: Unknown (built-in) filter 'wordwrap'"),
        ("{% for m in messages %}", "Unexpected"),
        ("{{ 'open }}", "unexpected end"),
        ("chatml", "leaves the user's message out"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than"),
        ("{% if 1 %}" * 5000, "nested more than"),
        ("{{ " + "(" * 900 + " }}", "nested more than"),
        ("{{ 'x' * 1000000000000 }}", "more than"),
        ("{{ range(1000000000000) }}", "more than"),
        ("{{ range(a % b=1) }}", "wrong kind"),
        ("{% set n = namespace() %}{% set n.i = [n] %}{{ n.i }}", "contain itself"),
        ("{% set a = [] %}{{ a.append({'a': a}) }}", "contain itself"),
        (
            "{% set n = namespace() %}{% for i in range(99999) %}{% set n.i = [n.i] %}{% endfor %}",
            "too deeply",
        ),
    ],
    ids=range(14),
)
def test_a_template_that_cannot_run_is_a_clear_error(tmp_path, source, cause):
    path = tmp_path / "bad.jinja"
    path.write_text(source)
    with pytest.raises(ValueError, match=r"bad\.jinja") as error:
        Scripted(chat_template=path)
    assert cause in str(error.value)


def test_a_model_whose_template_cannot_run_still_completes(tmp_path):
    folder = shutil.copytree(checkpoints.checkpoint("qwen3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% extends 'base' %}")
    with Scripted(checkpoints.gguf(folder)) as server:
        assert server.complete().status_code == 200
        assert "--chat-template and one of plain, chatml" in server.chat().json()["error"]["message"]


def test_two_turns_of_the_user_are_joined_for_a_template_that_refuses_them(tokenizer):
    path = TEMPLATES / "mistral.jinja"
    with pytest.raises(jinja2.TemplateError):
        expected(path.read_text(), HELLO * 2)
    with Scripted(chat_template=path) as server:
        assert rendered(server, tokenizer, HELLO * 2).count(HELLO[0]["content"]) == 2


def test_a_conversation_that_the_template_refuses_is_400(tmp_path):
    path = tmp_path / "fussy.jinja"
    path.write_text("{% if draft %}{{ raise_exception('No drafts') }}{% endif %}" + checkpoints.CHAT_TEMPLATE)
    with Scripted(chat_template=path) as server:
        response = server.chat(chat_template_kwargs={"draft": True})
    assert response.status_code == 400 and "No drafts" in response.json()["error"]["message"]
