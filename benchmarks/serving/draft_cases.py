"""A draft model over a slow link, on ordinary chat and coding prompts."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import gguf

from benchmarks.serving import loads
from benchmarks.serving import tuned_peer as peer
from benchmarks.serving.models import model_named
from benchmarks.serving.results import Row, compare
from benchmarks.serving.rig import Rig, Server
from benchmarks.serving.servers import llama_cpp_rpc, server_of, two_workers

QUESTIONS = (
    "Explain how a watermill turns the flow of a river into useful work.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Plan a three-day trip to Lisbon for a family with two children.",
    "Write a C++ class for a fixed-size ring buffer of integers.",
    "What are the main differences between a virus and a bacterium?",
    "Write a bash script that finds the ten largest files under a folder, and explain it.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Write an SQL query for each customer's total orders last year, and explain each clause.",
    "Draft a polite email asking my landlord to repair the heating.",
    "Implement binary search in JavaScript, with comments.",
    "Why did the Western Roman Empire fall? Give several reasons.",
    "My Python script raises KeyError when it reads a JSON config. How do I debug it?",
    "Give me a recipe for a vegetarian lentil soup.",
    "Write a Rust function that counts the words in a string, with a unit test.",
    "A train covers 180 km in 2.5 hours. Work out its speed in metres a second, step by step.",
    "Explain the difference between git merge and git rebase, with examples.",
    "What should I consider before adopting a dog?",
    "Write a small HTML page with a form for a name and an email address.",
    "Summarise the arguments for and against a four-day working week.",
    "Write a Go HTTP server that returns the current time as JSON.",
)
TUNING_QUESTION = "Describe how bread is made, and then write a Python function that scales a recipe."
REPLY_TOKENS = 64
FLAGS = ("--context", 512, "--no-prefix-cache")
PEER_CHOICES = (["--spec-draft-n-max", "8", "--spec-draft-p-min", "0.5"], peer.HEAD_IN_SERVER)


def chat_tokens(rig: Rig, question: str) -> list[int]:
    command = [rig.llama_cpp / "llama-tokenize", "-m", rig.gguf, "--stdin", "--ids", "--log-disable"]
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(json.loads(subprocess.check_output(list(map(str, command)), input=text, text=True)))


def reply(server: Server, prompt: list[int]) -> tuple[float, str]:
    """The seconds from its first token to its last, and its text."""
    times, pieces = zip(*server.stream(prompt, REPLY_TOKENS), strict=True)
    return times[-1] - times[0], "".join(pieces)


def take_turns(rig: Rig, servers: Mapping[str, Server], questions: Sequence[str]) -> dict[str, list[float]]:
    """Each one's tokens/s over all the questions. The first two must give the same text."""
    seconds = dict.fromkeys(servers, 0.0)
    for question in questions:
        replies = {name: reply(server, chat_tokens(rig, question)) for name, server in servers.items()}
        if len({text for _, text in list(replies.values())[:2]}) > 1:
            raise RuntimeError(f"drafts changed the reply to {question!r}")
        seconds = {name: total + replies[name][0] for name, total in seconds.items()}
    return {name: [len(questions) * (REPLY_TOKENS - 1) / total] for name, total in seconds.items()}


def always_wrong(rig: Rig) -> Path:
    """The draft model with its logits negated."""
    path = Path(shutil.copy(rig.gguf, rig.folder()))
    norm = next(
        tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output_norm.weight"
    )
    norm.data[...] *= -1
    return path


def drafts(rig: Rig) -> Iterator[Row]:
    model = model_named(rig, "real")
    start = partial(two_workers, rig, model.path, slow_link=True)

    def start_peer(rig: Rig, flags: peer.Flags) -> Server:
        draft = ["--spec-type", "draft-simple", "--model-draft", rig.gguf, "--device-draft", "none"]
        return llama_cpp_rpc(rig, 1, *draft, *flags, slow_link=True, gguf=model.path)

    def tuning_rate(server: Server) -> float:
        return 1 / reply(server, chat_tokens(rig, TUNING_QUESTION))[0]

    flags = peer.best_flags(rig, "real, drafts", PEER_CHOICES, start_peer, tuning_rate)
    drafted = start([*FLAGS, "--draft", rig.gguf])
    plain = server_of(start([*FLAGS, "--no-speculation"]))
    rates = take_turns(
        rig, {"ours": server_of(drafted), "plain": plain, "peer": start_peer(rig, flags)}, QUESTIONS
    )
    counts = drafted.describe()["requests"]
    note = f"{counts['right_guesses'] / counts['guessed_tokens']:.0%} of the guesses were right"
    setting = "real, one stream, 20 ms, SmolLM2-135M drafting"
    yield compare(setting, rates["ours"], "no drafts", rates["plain"], 1.6, note)
    yield compare(
        setting, rates["ours"], "llama.cpp RPC", rates["peer"], 1.3, f"peer: {' '.join(flags) or 'defaults'}"
    )

    sides = {"ours": server_of(drafted), "plain": plain}
    runs = rig.interleave(
        {name: partial(loads.decode_rate, model, 16, server) for name, server in sides.items()}
    )
    yield compare(
        "real, 16 streams, 20 ms, SmolLM2-135M drafting", runs["ours"], "no drafts", runs["plain"], 0.95
    )

    # Both sides still draft repeats, which would otherwise hide what the wrong drafts cost.
    misled = start([*FLAGS, "--draft", always_wrong(rig)])
    rates = take_turns(rig, {"ours": server_of(misled), "plain": server_of(start(FLAGS))}, QUESTIONS[:8])
    counts = misled.describe()["requests"]
    note = f"{counts['right_guesses']} of {counts['guessed_tokens']} guesses were right"
    yield compare(
        "real, one stream, 20 ms, drafts always wrong",
        rates["ours"],
        "no draft model",
        rates["plain"],
        0.95,
        note,
    )
