"""200 schema-constrained replies of a real model, sampled at temperature 1, checked by jsonschema.

python -m benchmarks.api.schemas
"""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

from benchmarks.api.common import CHAT_MODEL, conclude, two_stages
from tests.serving.cluster import Cluster

WANTED = 200
BATCH = 40
MOST_BATCHES = 10


def record(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT = {"type": "string"}
TASKS = [
    ("Describe a person.", record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120})),
    (
        "List three fruits.",
        {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 3, "maxItems": 3},
    ),
    (
        "Is 'I love it' positive?",
        record(
            label={"enum": ["positive", "négatif", "中立"]},
            score={"type": "number", "minimum": 0, "maximum": 1},
        ),
    ),
    (
        "Book a flight.",
        record(
            code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}, day={"type": "string", "format": "date"}
        ),
    ),
    (
        "Name a mill and its owner, if any.",
        record(mill=TEXT, owner={"anyOf": [{"$ref": "#/$defs/owner"}, {"type": "null"}]})
        | {"$defs": {"owner": record(name=TEXT, alive={"type": "boolean"})}},
    ),
]


def validates(cluster: Cluster, seed: int) -> bool | None:
    """None for a reply that ran out of tokens."""
    question, schema = TASKS[seed % len(TASKS)]
    body = {
        "messages": [{"role": "user", "content": f"{question} Answer in JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        "seed": seed,
        "max_tokens": 96,
    }
    with cluster.open("/v1/chat/completions", body) as response:
        choice = json.load(response)["choices"][0]
    if choice["finish_reason"] != "stop":
        return None
    try:
        jsonschema.validate(
            json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
        )
    except (ValueError, jsonschema.ValidationError):
        print("invalid:", choice["message"]["content"])
        return False
    return True


def main() -> None:
    verdicts: list[bool | None] = []
    with two_stages(CHAT_MODEL) as cluster, ThreadPoolExecutor(BATCH) as pool:
        while (missing := WANTED - len(verdicts) + verdicts.count(None)) > 0 and len(
            verdicts
        ) < BATCH * MOST_BATCHES:
            verdicts += pool.map(
                lambda seed: validates(cluster, seed), range(len(verdicts), len(verdicts) + missing)
            )
    valid = verdicts.count(True)
    figures = {
        "Valid": valid,
        "Invalid": verdicts.count(False),
        "Cut off by the token limit": verdicts.count(None),
    }
    conclude(figures, {"200 of 200 replies that ended by themselves validate": valid == WANTED})


if __name__ == "__main__":
    main()
