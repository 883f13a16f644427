"""Steady arrivals: so many streams, each of which sends its next request when its last one ends."""

import json
import os
import random
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.serving.cluster import MILLRACE

PROMPT_TOKENS = 1000
REPLY_TOKENS = 250


@dataclass(frozen=True)
class Arrivals:
    streams: int
    waves: int  # Requests on each stream.
    prompt_tokens: int = PROMPT_TOKENS
    reply_tokens: int = REPLY_TOKENS
    spread: float = 0  # If not 0, lengths are log-normal about those two, with this deviation.
    flags: Sequence[str] = ()  # For `millrace bench`.

    def lengths(self) -> list[tuple[int, int]]:
        """The first replies end one after another. Otherwise the streams would keep step, in waves."""
        source = random.Random(1)

        def varied(tokens: int) -> int:
            return max(2, round(tokens * min(source.lognormvariate(0, self.spread), 8)))

        replies = [max(2, self.reply_tokens * (i + 1) // self.streams) for i in range(self.streams)]
        replies += [self.reply_tokens] * (self.streams * (self.waves - 1))
        return [(varied(self.prompt_tokens), varied(reply)) for reply in replies]

    def send(self, url: str, folder: Path) -> dict[str, Any]:
        """Returns the summary of `millrace bench`. Every token must arrive."""
        lengths = self.lengths()
        table = folder / "lengths.csv"
        table.write_text("input_tokens,output_tokens\n" + "".join(f"{a},{b}\n" for a, b in lengths))
        options = {"url": url, "concurrency": self.streams, "requests": len(lengths), "lengths": table}
        command = [
            str(MILLRACE),
            "bench",
            "--json",
            *(f"--{name}={value}" for name, value in options.items()),
        ]
        summary = json.loads(
            subprocess.check_output([*command, *self.flags], env=os.environ | {"MILLRACE_LOG": "warning"})
        )
        if (summary["prompt_tokens"], summary["output_tokens"]) != tuple(
            map(sum, zip(*lengths, strict=True))
        ):
            raise RuntimeError(f"{url} miscounted its tokens: {summary}")
        return dict(summary)
