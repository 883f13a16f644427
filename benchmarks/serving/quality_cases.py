"""What 8-bit activations and KV cost in perplexity, and a real model in the format that people run."""

import json
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.serving.models import model_named
from benchmarks.serving.results import Row
from benchmarks.serving.rig import TOOLS, Rig
from benchmarks.serving.servers import two_workers

# A part of Python's language reference, which every Python carries.
TEXT = " ".join((topics["execmodel"] + topics["objects"] + topics["types"] + topics["specialnames"]).split())
WINDOWS = 8
REAL_WINDOWS = 32  # With 8, chance alone moves the result by as much as its target allows.
STAGES = 4


def our_perplexity(
    rig: Rig, gguf: Path, stages: int, activation_bits: int, kv_type: str, windows: int = WINDOWS
) -> float:
    tokenize = [
        rig.llama_cpp / "llama-tokenize",
        "-m",
        gguf,
        "--stdin",
        "--ids",
        "--no-escape",
        "--log-disable",
    ]
    ids = json.loads(subprocess.check_output(list(map(str, tokenize)), input=TEXT, text=True))[
        : windows * 512
    ]
    if len(ids) < windows * 512:
        raise RuntimeError(f"the text has only {len(ids)} tokens")
    command = [TOOLS / "perplexity", gguf, stages, activation_bits, kv_type]
    return float(subprocess.check_output(list(map(str, command)), input=" ".join(map(str, ids)), text=True))


def their_perplexity(rig: Rig, gguf: Path) -> float:
    text = rig.folder() / "text"
    text.write_text(TEXT)
    command = [rig.llama_cpp / "llama-perplexity", "-m", gguf, "-f", text, "--no-escape", "-c", 512, "-t", 1]
    output = subprocess.check_output(
        [*map(str, command), "--chunks", str(REAL_WINDOWS)], stderr=subprocess.STDOUT, text=True
    )
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])


def real_perplexity(rig: Rig) -> Iterator[Row]:
    gguf = model_named(rig, "real").path
    cluster = two_workers(rig, gguf, [])
    question = {"role": "user", "content": "What is the capital of France?"}
    with cluster.open(
        "/v1/chat/completions", {"model": cluster.model, "messages": [question], "temperature": 0}
    ) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    if "Paris" not in reply:
        raise RuntimeError(f"two workers answered {reply!r}")
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(their_perplexity, rig, gguf)
        ours = our_perplexity(rig, gguf, 2, 32, "f16", REAL_WINDOWS)
    change = 100 * (ours / theirs.result() - 1)
    setting = "Change in perplexity, %, SmolLM2-1.7B in Q4_K_M, 2 stages"
    yield Row(
        setting,
        f"{ours:.3f}",
        f"llama.cpp: {theirs.result():.3f}",
        [change],
        -0.3,
        0.3,
        f"two workers said {reply!r}",
        floor_margin=0,
    )


def perplexity(rig: Rig) -> Iterator[Row]:
    def measure(setting: tuple[int, str]) -> float:
        return our_perplexity(rig, rig.gguf, STAGES, *setting)

    settings = {"16-bit activations": (16, "f16"), "8-bit activations": (8, "f16"), "Q8_0 KV": (32, "q8_0")}
    with ThreadPoolExecutor(len(rig.cores)) as pool:
        exact, *others = pool.map(measure, [(32, "f16"), *settings.values()])
    for name, value in zip(settings, others, strict=True):
        setting = f"Change in perplexity, %, {STAGES} stages, {name}"
        yield Row(
            setting, f"{value:.3f}", f"32-bit activations, F16 KV: {exact:.3f}", [100 * (value / exact - 1)]
        )
