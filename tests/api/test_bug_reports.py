"""Checkpoints and requests of the kinds that other servers' users have reported as broken."""

import json
import shutil

import gguf
import pytest
import transformers

from tests import checkpoints
from tests.api.protocols import body_of, chat
from tests.api.scripted import HELLO, Scripted
from tests.scripted_model import rewrite, write_model

LEVEL = {
    "name": "level",
    "description": "Reads a gauge.",
    "parameters": {"type": "object", "properties": {"at": {}}},
}
TOOLS = [{"type": "function", "function": LEVEL}]
TURNS = (
    "{% for m in messages %}{{ m.role }}> {{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}assistant>"
)
NAMES = "{% for t in tools %}[{{ t.function.name }}]{% endfor %}"


def added(content, **flags):
    usual = dict.fromkeys(["special", "lstrip", "rstrip", "normalized", "single_word"], False)
    return usual | {"content": content} | flags


@pytest.fixture
def checkpoint(tmp_path):
    """Makes a copy of a tiny checkpoint with more added tokens, and with members set in its JSON files."""

    def copy(tokens=(), **files):
        folder = shutil.copytree(checkpoints.checkpoint("qwen2"), tmp_path / "model")
        if "chat_template" in files.get("tokenizer_config", {}):
            (folder / "chat_template.jinja").unlink()
        known = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        more = [token | {"id": known[-1]["id"] + 1 + index} for index, token in enumerate(tokens)]
        for name, members in (files | {"tokenizer": {"added_tokens": known + more}}).items():
            path = folder / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | members))
        return folder

    return copy


def tokenizer_of(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def next_id():
    return checkpoints.tokenizer("qwen2").get_vocab_size()


@pytest.mark.parametrize("only_in_config", [False, True])
def test_an_added_token_is_found_with_the_spaces_that_it_takes(checkpoint, only_in_config):
    token = added("<gauge>", rstrip=True, lstrip=True)
    folder = (
        checkpoint(tokenizer_config={"added_tokens_decoder": {next_id(): token}})
        if only_in_config
        else checkpoint([token])
    )
    text = "The <gauge>\n  reads"
    with Scripted(checkpoints.gguf(folder)) as server:
        assert server.prompt_of(server.complete(prompt=text)) == tokenizer_of(folder).encode(text)


@pytest.mark.parametrize(
    ("template", "tools"),
    [
        ("{% for m in messages %}{{ pad_token }}{{ m.content }}{% endfor %}", None),
        (NAMES + TURNS, TOOLS),
        ([{"name": "default", "template": TURNS}, {"name": "tool_use", "template": NAMES + TURNS}], TOOLS),
    ],
    ids=["any named token", "only with tools", "a second template for tools"],
)
def test_a_prompt_is_that_of_transformers(checkpoint, template, tools):
    folder = checkpoint(tokenizer_config={"chat_template": template, "pad_token": "<|im_start|>"})
    expected = tokenizer_of(folder).apply_chat_template(HELLO, tools=tools, add_generation_prompt=True)[
        "input_ids"
    ]
    with Scripted(checkpoints.gguf(folder)) as server:
        assert server.prompt_of(server.chat(tools=tools)) == expected


def test_a_template_that_fails_on_tools_is_not_replaced_in_silence(checkpoint):
    template = (
        "{% for t in tools or [] %}{{ t.function.name | tojson(ensure_ascii=True) }}{% endfor %}" + TURNS
    )
    folder = checkpoint(tokenizer_config={"chat_template": template})
    with Scripted(checkpoints.gguf(folder)) as server:
        response = server.chat(tools=TOOLS)
        expected = tokenizer_of(folder).apply_chat_template(HELLO, tools=TOOLS)["input_ids"]
        assert response.status_code == 400 or server.prompt_of(response) == expected


@pytest.mark.parametrize(
    "check",
    [
        "m.role == 'system'",
        "m.tool_calls and m.tool_calls | length > 1",
        "m.tool_calls and m.tool_calls[0].id | length != 9",
    ],
    ids=["no system turn", "one call a turn", "ids of nine letters"],
)
def test_a_history_of_calls_is_fitted_to_a_fussy_template(tmp_path, check):
    path = tmp_path / "fussy.jinja"
    start = "" if "system" in check else "{{ tools | tojson }}"
    path.write_text(
        start + "{% for m in messages if " + check + " %}{{ raise_exception('no') }}{% endfor %}" + TURNS
    )
    function = {"name": "level", "arguments": '{"at": "weir"}'}
    calls = [
        {"id": f"call_from_elsewhere_{number}", "type": "function", "function": function}
        for number in range(2)
    ]
    answers = [{"role": "tool", "tool_call_id": call["id"], "content": "2 m"} for call in calls]
    with Scripted(chat_template=path) as server:
        body_of(
            server.chat(messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *answers], tools=TOOLS)
        )


def test_every_listed_end_token_and_a_special_stop_string_end_a_reply(checkpoint):
    tokens = [added(f"<end{number}>", special=True) for number in range(5)]
    ends = list(range(next_id(), next_id() + 4))
    with Scripted(checkpoints.gguf(checkpoint(tokens, generation_config={"eos_token_id": ends}))) as server:
        for last, stop in [("<end3>", []), ("<end4>", ["<end4>"])]:
            server.script(reply=f"Open.{last} And more")
            choice = body_of(server.complete(stop=stop))["choices"][0]
            assert (choice["text"], choice["finish_reason"]) == ("Open.", "stop")


def test_a_checkpoints_sampling_settings_are_the_defaults_and_a_seed_of_minus_one_is_random(checkpoint):
    folder = checkpoint(generation_config={"do_sample": True, "top_k": 3, "temperature": 0.5})
    with Scripted(checkpoints.gguf(folder)) as server:
        for _ in range(3):
            server.chat(seed=-1)
        seen = server.seen()["generations"]
    assert {(one["top_k"], one["temperature"]) for one in seen} == {(3, 0.5)}
    assert len({one["seed"] for one in seen}) == 3


def test_a_saved_head_is_used_though_the_config_calls_it_tied(tmp_path):
    folder = shutil.copytree(checkpoints.checkpoint("llama"), tmp_path / "tied")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    heads = [
        next(
            tensor.data.tobytes()
            for tensor in gguf.GGUFReader(checkpoints.gguf(model)).tensors
            if tensor.name == "output.weight"
        )
        for model in (folder, "llama")
    ]
    assert heads[0] == heads[1]


def test_a_gguf_that_does_not_say_how_to_split_text_gets_a_warning(tmp_path):
    with Scripted(
        rewrite(checkpoints.gguf("qwen2"), tmp_path / "old.gguf", {"tokenizer.ggml.pre": None})
    ) as server:
        assert "split" in server.stop()


def test_a_plain_token_that_looks_like_an_end_is_text(tmp_path):
    write_model(tmp_path / "model.gguf", pieces=[b"</s>"])
    with Scripted(tmp_path / "model.gguf") as server:
        assert server.prompt_of(server.complete(prompt="<s>5</s>")) == list(b"<s>5</s>")


def test_one_long_word_is_refused_by_a_splitter_that_recurses(tmp_path):
    with Scripted(
        rewrite(checkpoints.gguf("qwen2"), tmp_path / "model.gguf", {"tokenizer.ggml.pre": "tekken"})
    ) as server:
        assert server.complete(prompt="gattaca" * 20_000).json()["error"]["code"] == "context_length_exceeded"


def test_a_large_integer_keeps_its_digits(qwen):
    qwen.script(
        reply='<tool_call>\n{"name": "level", "arguments": {"at": 36893488147419103233}}\n</tool_call>'
    )
    assert chat(qwen, [LEVEL], False).calls == [("level", {"at": 36893488147419103233})]


def test_a_turn_in_the_shape_that_codex_sends(qwen):
    qwen.script(reply='<tool_call>\n{"name": "river__level", "arguments": {}}\n</tool_call>')
    function = {"type": "function", "strict": False} | LEVEL
    items = [
        {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": "Read it."}],
        }
        for role in ("developer", "developer", "user", "user")
    ]
    items.append(
        {"type": "function_call", "status": "completed", "name": "level", "arguments": "{}", "call_id": "1"}
    )
    items.append({"type": "function_call_output", "id": "fco_1", "call_id": "1", "output": "2 m"})
    body = {
        "input": items,
        "tools": [
            function,
            {"type": "namespace", "name": "river", "tools": [function]},
            {"type": "web_search"},
        ],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "2"},
    }
    (call,) = body_of(qwen.http.post("/v1/responses", json=body))["output"]
    assert (call["namespace"], call["name"]) == ("river", "level")
