"""Agents' own clients, unchanged, each finish a streamed turn with a tool call and its result.

A small real model is too weak for that, so the cluster serves a scripted one. It thinks and calls a tool,
and once it has a result it thinks and answers. Run it with `make check-clients`.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.api.common import conclude
from tests.scripted_model import write_model
from tests.serving.cluster import MILLRACE, Cluster

MODEL = "scripted"
KEY = "a-key-that-only-this-check-uses"
QUESTION = "What is the weather in Oslo?"
ANSWER = "It is sunny."
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
# Codex's own tool, so that one model serves every client.
FUNCTION: dict[str, Any] = {"name": "exec_command", "description": "Runs a command.", "parameters": SCHEMA}
COMMAND = "echo sun$((6*7))"
RESULT = "sun42"
TEMPLATES = MILLRACE.parents[1] / "deps" / "llama.cpp" / "models" / "templates"


def write_agent_model(path: Path) -> None:
    """Its prompt ends in a token that tells whether the last message holds the tool's result."""
    template = (TEMPLATES / "Qwen-Qwen3-0.6B.jinja").read_text()
    cue = f"'!' if messages[-1].role == 'tool' and '{RESULT}' in messages[-1].content else '?'"
    template += "{%- if add_generation_prompt %}{{ '<think>' + (" + cue + ") }}{% endif %}"
    call = json.dumps({"name": FUNCTION["name"], "arguments": {"cmd": COMMAND}}).encode()
    asking = [
        b"?",
        b"I must",
        b" look.\n</think>\n\n",
        b"<tool_call>\n",
        call[:30],
        call[30:50],
        call[50:],
        b"\n</tool_call>",
    ]
    answering = [b"!", b"Now I know.\n</think>\n\n", ANSWER[:5].encode(), ANSWER[5:].encode()]
    write_model(
        path, template, pieces=asking + answering, follows=dict([*pairwise(asking), *pairwise(answering)])
    )


def exec_command(cmd: str) -> str:
    """Runs a command."""
    return RESULT if cmd == COMMAND else "unknown command"


def openai_chat(url: str) -> str:
    import openai

    chat = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions
    history: list[Any] = [{"role": "user", "content": QUESTION}]
    tools: list[Any] = [{"type": "function", "function": FUNCTION}]
    for _ in range(2):
        with chat.stream(model=MODEL, messages=history, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        history.append(message)
        for call in message.tool_calls or []:
            result = exec_command(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return str(message.content)


def openai_responses(url: str) -> str:
    import openai

    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).responses
    history: list[Any] = [{"role": "user", "content": QUESTION}]
    tools: list[Any] = [{"type": "function"} | FUNCTION]
    for _ in range(2):
        with responses.stream(model=MODEL, input=history, tools=tools) as stream:
            response = stream.get_final_response()
        history += response.output
        for call in response.output:
            if call.type == "function_call":
                result = exec_command(**json.loads(call.arguments))
                history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return str(response.output_text)


def anthropic_sdk(url: str) -> str:
    import anthropic

    messages = anthropic.Anthropic(base_url=url, api_key=KEY).messages
    history: list[Any] = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "tools": [{"name": FUNCTION["name"], "input_schema": SCHEMA}]}
    for _ in range(2):
        counted = messages.count_tokens(**request, messages=history).input_tokens
        with messages.stream(**request, messages=history, max_tokens=32000) as stream:
            message = stream.get_final_message()
        if counted != message.usage.input_tokens + message.usage.cache_read_input_tokens:
            return f"{counted} tokens were counted, and {message.usage} used"
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": exec_command(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return str(message.content[-1].text)


def openai_agents(url: str) -> str:
    import agents
    import openai

    async def run() -> str:
        model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY))
        agent = agents.Agent(name="helper", model=model, tools=[agents.function_tool(exec_command)])
        turn = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
        async for _ in turn.stream_events():
            pass
        return str(turn.final_output)

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


def pydantic_ai(url: str) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run(kind: Any) -> str:
        agent = Agent(
            kind(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY)), tools=[exec_command]
        )
        async with agent.run_stream(QUESTION) as turn:
            return str(await turn.get_output())

    return " or ".join({asyncio.run(run(kind)) for kind in (OpenAIChatModel, OpenAIResponsesModel)})


def lite_llm(url: str) -> str:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or it fetches its prices.
    import litellm

    answers = set()
    for provider, base in [("openai", f"{url}/v1"), ("anthropic", url)]:
        history: list[Any] = [{"role": "user", "content": QUESTION}]
        tools = [{"type": "function", "function": FUNCTION}]
        for _ in range(2):
            stream = litellm.completion(
                f"{provider}/{MODEL}", history, tools=tools, stream=True, api_base=base, api_key=KEY
            )
            message = litellm.stream_chunk_builder(list(stream)).choices[0].message
            history.append(message)
            for call in message.tool_calls or []:
                result = exec_command(**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        answers.add(str(message.content))
    return " or ".join(answers)


def codex(url: str) -> str:
    """With the settings of `millrace agent-config`. It has no sandbox, which containers often forbid."""
    import codex_cli_bin

    asking: list[str | Path] = [
        MILLRACE,
        "agent-config",
        "codex",
        "--url",
        url,
        "--model",
        MODEL,
        "--api-key",
        KEY,
    ]
    settings = subprocess.check_output(asking, text=True)
    offline = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "config.toml").write_text(offline + settings)
        command = [
            codex_cli_bin.bundled_codex_path(),
            "exec",
            "--skip-git-repo-check",
            "--sandbox",
            "danger-full-access",
            QUESTION,
        ]
        variables = os.environ | {"CODEX_HOME": home, "MILLRACE_API_KEY": KEY}
        return subprocess.check_output(
            command, cwd=home, env=variables, stdin=subprocess.DEVNULL, text=True, timeout=120
        ).strip()


CLIENTS: list[tuple[str, str, Callable[[str], str]]] = [
    ("openai", "chat", openai_chat),
    ("openai", "Responses", openai_responses),
    ("anthropic", "Messages", anthropic_sdk),
    ("openai-agents", "Responses", openai_agents),
    ("pydantic-ai-slim", "chat and Responses", pydantic_ai),
    ("litellm", "chat and Messages", lite_llm),
    ("openai-codex-cli-bin", "Responses", codex),
]


def main() -> None:
    checks = {}
    with tempfile.TemporaryDirectory() as name, Cluster(folder := Path(name)) as cluster:
        write_agent_model(folder / "model.gguf")
        (folder / "keys").write_text(f"agents {KEY}\n")
        flags = ["--alias", MODEL, "--api-keys", folder / "keys", "--workers", 1]
        cluster.serve(folder / "model.gguf", *flags)
        cluster.wait_healthy()
        for package, protocol, run in CLIENTS:
            answer = run(cluster.url)
            print(package, repr(answer), file=sys.stderr)
            checks[f"{package} {version(package)} finishes a turn ({protocol})"] = answer == ANSWER
    conclude({}, checks)


if __name__ == "__main__":
    main()
