"""Each of llama.cpp's chat templates reads its model's replies, however they are cut into tokens."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from tests.api import template_replies as replies
from tests.api.protocols import PROTOCOLS, Reply, chat
from tests.api.scripted import Scripted
from tests.api.template_replies import CALLS, FUNCTIONS, TEXT, THOUGHT
from tests.scripted_model import write_model

CONTROL = re.compile(r"<\|[\w:\"]+\|>|<\|\w+>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]")
ADDED = re.compile(r"</?(?:\w+:)?(?:think|tool_call)>|｜DSML｜")


def cut(reply, markers, rng, longest):
    """Each marker stays whole."""
    pieces = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", reply) if markers else [reply]:
        rest = b"" if part in markers else part.encode()
        pieces += [part] * (part in markers)
        while rest:
            length = rng.randint(1, longest)
            if CONTROL.fullmatch(rest[:length].decode(errors="replace")):
                continue  # llama.cpp would take it for a control token, by its spelling.
            pieces.append(rest[:length])
            rest = rest[length:]
    return pieces


def serve(name, folder, markers_are_tokens):
    source = (replies.FOLDER / f"{name}.jinja").read_text()
    reply = replies.reply_of(name)
    source += "{# <|flush|> #}" * ("Solar" in name)  # With this token, <|end|> does not end a reply.
    control, added = (sorted(set(kind.findall(source))) * markers_are_tokens for kind in (CONTROL, ADDED))
    rng = random.Random(name)
    cuts = [cut(reply, control + added, rng, longest) for longest in (1, 3, 8, 20, 64)]
    pieces = [piece for piece in itertools.chain(*cuts) if isinstance(piece, bytes)]
    ids = write_model(folder / "model.gguf", source, control, added, pieces)
    return Scripted(folder / "model.gguf"), reply, [[ids[piece] for piece in pieces] for pieces in cuts]


def test_the_templates_are_there():
    assert len(replies.NAMES) > 70


@pytest.mark.parametrize("markers_are_tokens", [True, False], ids=["marker tokens", "plain tokens"])
@pytest.mark.parametrize("name", replies.NAMES)
def test_a_reply_reads_the_same_in_every_cut_and_protocol(name, markers_are_tokens, tmp_path):
    server, reply, cuts = serve(name, tmp_path, markers_are_tokens)
    # Some models have no way to write a thought, text beside a call, or a second call.
    expected = Reply(
        THOUGHT * (THOUGHT in reply),
        TEXT * (TEXT in reply),
        [call for call in CALLS if call[1]["city"][-4:] in reply],
    )
    functions = FUNCTIONS if expected.calls else []
    with server:
        for tokens, protocol, stream in itertools.product(cuts, PROTOCOLS, [True, False]):
            server.script(reply=tokens, context=32000)
            assert protocol(server, functions, stream) == expected
        assert server.seen()["redraws"] == 0
        server.script(reply=cuts[0], context=32000)
        assert chat(server, functions, True).argument_pieces >= 3 * len(expected.calls)


@pytest.mark.parametrize("name", replies.NAMES)
def test_a_forced_call_fits_its_schema_and_goes_back_as_history(name, tmp_path):
    server, reply, _ = serve(name, tmp_path, True)
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    with server:
        # Random tokens would seldom end a thought.
        server.script(
            reply=reply[: reply.find(THOUGHT) + len(THOUGHT) + 30] * (THOUGHT in reply), context=32000
        )
        response = server.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, n=4, seed=1)
        if name == replies.NO_CALLS:
            assert "--chat-template" in response.json()["error"]["message"]
            return
        assert response.status_code == 200, response.text
        for choice in response.json()["choices"]:
            (call,) = choice["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), replies.PLACE)
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
        history = [{"role": "user", "content": "Hello"}, choice["message"], result]
        prompt = server.prompt_of(server.chat(messages=history, tools=tools, max_tokens=1))
        assert b"Sunny" in bytes(token for token in prompt if token < 256)
