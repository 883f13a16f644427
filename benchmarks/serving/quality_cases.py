"""What 8-bit activations and KV cost in perplexity."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from benchmarks.serving.results import Row
from benchmarks.serving.rig import BUILD, TOOLS, Rig

TOKENS = 8 * 512 + 1
STAGES = 4


def perplexity(rig: Rig) -> Iterator[Row]:
    """The text is a part of Python's language reference, which every Python carries."""
    gguf = str(rig.gguf)
    text = " ".join((topics["execmodel"] + topics["objects"] + topics["types"]).split())
    tokenize = [
        str(BUILD / "env" / "bin" / "llama-tokenize"),
        "-m",
        gguf,
        "--stdin",
        "--ids",
        "--log-disable",
    ]
    ids = " ".join(map(str, json.loads(subprocess.check_output(tokenize, input=text, text=True))[:TOKENS]))

    def measure(setting: tuple[int, str]) -> float:
        command = [str(TOOLS / "perplexity"), gguf, str(STAGES), *map(str, setting)]
        return float(subprocess.check_output(command, input=ids, text=True))

    settings = {"16-bit activations": (16, "f16"), "8-bit activations": (8, "f16"), "Q8_0 KV": (32, "q8_0")}
    with ThreadPoolExecutor(len(rig.cores)) as pool:
        exact, *others = pool.map(measure, [(32, "f16"), *settings.values()])
    for name, value in zip(settings, others, strict=True):
        setting = f"Change in perplexity, %, {STAGES} stages, {name}"
        yield Row(
            setting, f"{value:.3f}", f"32-bit activations, F16 KV: {exact:.3f}", [100 * (value / exact - 1)]
        )
