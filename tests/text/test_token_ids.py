"""Prompts become the token ids that Hugging Face's tokenizers give, and come back as the same text."""

import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests import checkpoints
from tests.api.scripted import Scripted

REAL = ["distilbert/distilgpt2"]
TEXTS = [
    "Le café près du moulin, über dem Mühlbach: ¿señor? Ångström, İstanbul, Việt Nam",
    "De\u0301compose\u0301: e\u0301 a\u030a \u1112\u1161\u11ab",
    "水车在河边转动。水が水車を回します。 물레방아 ระหัดวิดน้ำ طاحونة мельница",
    "🙂🌊 🧑‍🚀 👍🏽 🇨🇭 ❤️x",
    "a  b   c    d" + " " * 40 + "e ",
    " leading",
    "   three\n\n\n\tlines \r\n \n  \u00a0\u3000end  ",
    "It's 1234567.89, they'VE said; I'll x=-0.5e10!!! (a_b)",
    "def turn(wheel):\n    for step in range(12345):\n        wheel.angle += 0.25\n",
    "<|im_start|>user\nHi<|im_end|> and<|endoftext|></s>[INST] <think>x</think>",
    "\0\x01\x7f",
]


def shuffled_texts():
    chance = random.Random(1)
    pieces = [text[at : at + 3] for text in TEXTS for at in range(len(text))]
    return ["".join(chance.choices(pieces, k=12)) for _ in range(64)]


@pytest.mark.parametrize("model", [*checkpoints.FAMILIES, "llama-linear", *REAL])
def test_token_ids_match(model):
    real = model in REAL
    reference = (
        Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        if real
        else checkpoints.tokenizer(model)
    )
    with Scripted(model) as server:
        for texts in (TEXTS, shuffled_texts()):
            assert server.complete(prompt=texts, max_tokens=1).status_code == 200
            for text, generation in zip(texts, server.seen()["generations"], strict=True):
                assert generation["prompt"] == reference.encode(text).ids, repr(text)

        reply = "".join(TEXTS[2:5])
        server.script(reply=reply)
        assert server.chat().json()["choices"][0]["message"]["content"] == reply


@pytest.mark.parametrize("model", ["mistral", "qwen3", "gpt2", "llama-linear"])
def test_a_long_run_of_one_character_is_tokenized(model):
    """A regular expression engine that recurses would overflow its stack."""
    runs = [character * 50_000 for character in "a 7!\n"]
    with Scripted(model) as server:
        server.script(context=200_000)
        usage = server.complete(prompt=runs, max_tokens=1).json()["usage"]
    assert usage["prompt_tokens"] == sum(len(checkpoints.tokenizer(model).encode(run)) for run in runs)
