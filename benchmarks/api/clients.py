"""The openai package, LangChain and guidellm, unchanged, against a real model on two workers.

make check-clients    (guidellm is large, so it has an environment of its own)
"""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openai
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from benchmarks.api.common import CHAT_MODEL, conclude, two_stages

QUESTION = "What is the weather in Paris?"
GUIDELLM_REQUESTS = 12
GUIDELLM_TOKENS = 16


class Weather(BaseModel):
    """Looks up the weather in a city."""

    city: str = Field(max_length=30)


def check_openai(url: str, model: str) -> dict[str, bool]:
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    request: dict[str, Any] = {
        "model": model,
        "messages": messages,
        "temperature": 0,
        "max_completion_tokens": 48,
    }
    whole = chat.create(**request).choices[0].message.content
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat.create(**request, stream=True))
    parsed = chat.parse(**request, response_format=Weather).choices[0].message.parsed

    tools = [openai.pydantic_function_tool(Weather)]
    with chat.stream(**request, tools=tools, tool_choice="required", parallel_tool_calls=False) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls or []
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is sunny and 23 degrees."}]
    answer = chat.create(**request, tools=tools, tool_choice="none").choices[0].message.content
    print(f"{parsed!r}\n{call.function.name}({call.function.arguments})\n{answer}", file=sys.stderr)
    return {
        "openai streams": bool(whole) and streamed[:20] == whole[:20],
        "openai parses": isinstance(parsed, Weather),
        "openai makes a tool round trip": isinstance(call.function.parsed_arguments, Weather)
        and bool(answer),
    }


def check_langchain(url: str, model: str) -> dict[str, bool]:
    settings: dict[str, Any] = {"base_url": f"{url}/v1", "api_key": "none", "max_completion_tokens": 48}
    chat = ChatOpenAI(model=model, temperature=0, **settings)
    calls = chat.bind_tools([Weather], tool_choice="Weather").invoke(QUESTION).tool_calls
    return {
        "LangChain streams": sum(bool(chunk.content) for chunk in chat.stream(QUESTION)) > 1,
        "LangChain gets structured output": isinstance(
            chat.with_structured_output(Weather).invoke(QUESTION), Weather
        ),
        "LangChain calls a tool": [call["name"] for call in calls] == ["Weather"],
    }


def check_guidellm(url: str) -> dict[str, bool]:
    options = {
        "--backend": f"kind=openai_http,target={url}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": f"kind=max_requests,count={GUIDELLM_REQUESTS}",
        "--data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={GUIDELLM_TOKENS}",
        "--tokenizer": f"kind=huggingface_auto,model={CHAT_MODEL}",
    }
    command = [
        str(Path(sys.executable).with_name("guidellm")),
        "run",
        *(word for pair in options.items() for word in pair),
    ]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True, timeout=600)
        requests = json.loads(Path(folder, "benchmarks.json").read_text())["benchmarks"][0]["requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    return {
        "guidellm gets every token": lengths == [GUIDELLM_TOKENS] * GUIDELLM_REQUESTS
        and not requests["errored"]
    }


def main() -> None:
    with two_stages(CHAT_MODEL) as cluster:
        checks = check_openai(cluster.url, cluster.model) | check_langchain(cluster.url, cluster.model)
        checks |= check_guidellm(cluster.url)
    conclude({name: version(name) for name in ("openai", "langchain-openai", "guidellm")}, checks)


if __name__ == "__main__":
    main()
