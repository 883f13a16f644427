"""Batches of completions, through OpenAI's SDK."""

import json
import random

import openai

from tests.serving.cluster import Cluster


def client_of(cluster: Cluster, key: str = "none") -> openai.OpenAI:
    return openai.OpenAI(
        base_url=cluster.url + "/v1", api_key=key, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def submit(client: openai.OpenAI, lines: int, prompt_tokens: int, output_tokens: int) -> str:
    """No two prompts begin alike. Returns the batch's id."""
    rows = [
        {
            "custom_id": str(index),
            "method": "POST",
            "url": "/v1/completions",
            "body": {
                "prompt": random.choices(range(100, 5000), k=prompt_tokens),
                "max_tokens": output_tokens,
                "temperature": 0,
                "ignore_eos": True,
            },
        }
        for index in range(lines)
    ]
    file = client.files.create(
        file=("lines.jsonl", "\n".join(map(json.dumps, rows)).encode()), purpose="batch"
    )
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    ).id
