"""Two alternating chats with 900 tokens of history: how much sooner does a later turn start than the first?

python -m benchmarks.api.prefix_cache
"""

import json
import random
import statistics
import time

from benchmarks.api.common import CHAT_MODEL, conclude, two_stages
from tests.serving.cluster import Cluster

HISTORY_TOKENS = 900
ROUNDS = 3
LATER_TURNS = 3
WORDS = ["mill", "water", "wheel", "stone", "grain", "river", "gate", "flour", "bridge", "field"]


def turn(cluster: Cluster, messages: list[dict[str, str]], question: str) -> tuple[float, int]:
    """Adds a question and its answer. Returns the time to the first token and the prompt's tokens."""
    messages.append({"role": "user", "content": question})
    body = {"messages": messages, "max_tokens": 16, "temperature": 0, "stream": True}
    sent = time.perf_counter()
    with cluster.open("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}) as stream:
        events = [
            (time.perf_counter(), json.loads(line[6:])) for line in stream if line.startswith(b"data: {")
        ]
    answer = "".join(event["choices"][0]["delta"]["content"] for _, event in events[:-1])
    messages.append({"role": "assistant", "content": answer})
    return events[0][0] - sent, events[-1][1]["usage"]["prompt_tokens"]


def main() -> None:
    chance = random.Random(1)
    cold_s, warm_s, ratios, lengths = [], [], [], []
    with two_stages(CHAT_MODEL, "--context", 2048) as cluster:
        turn(cluster, [], "Hello")  # So that no chat pays for the first touch of the weights.
        for _ in range(ROUNDS):
            chats = [
                [{"role": "system", "content": " ".join(chance.choices(WORDS, k=HISTORY_TOKENS - 20))}]
                for _ in range(2)
            ]
            first = [turn(cluster, chat, "Which word do you see most often?") for chat in chats]
            cold_s += [seconds for seconds, _ in first]
            lengths += [tokens for _, tokens in first]
            for _ in range(LATER_TURNS):
                for chat, (cold, _) in zip(chats, first, strict=True):
                    warm_s.append(turn(cluster, chat, "And which one after that?")[0])
                    ratios.append(cold / warm_s[-1])
    figures = {
        "History, tokens": min(lengths),
        "First token when cold, median ms": 1000 * statistics.median(cold_s),
        "First token of a later turn, median ms": 1000 * statistics.median(warm_s),
        "Times sooner, median": statistics.median(ratios),
        "Times sooner, least": min(ratios),
    }
    conclude(figures, {"Every later turn starts at least 5 times sooner": min(ratios) >= 5})


if __name__ == "__main__":
    main()
