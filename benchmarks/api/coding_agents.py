"""Takes the real Claude Code and Codex through an image, their context, a deferred tool and a slow prompt.

They have the settings of `millrace agent-config`, an empty home and environment, and a proxy that leads
nowhere for everything but loopback. The server and its worker are real. The model is scripted: its template
looks at the conversation, and ends the prompt with a token from which one reply follows. Run it with
`make check-clients`; it takes about eight minutes.
"""

import base64
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
from PIL import Image

from benchmarks.api.agents import ANSWER, KEY, TEMPLATES
from benchmarks.api.common import conclude
from benchmarks.api.recorder import Exchange, Recorder
from tests.scripted_model import write_model
from tests.serving.cluster import MILLRACE, Cluster

CONTEXT = 120_000
SLOW_PROMPT_S = float(os.environ.get("SLOW_PROMPT_S", "360"))
SEARCHING_MODEL = "gpt-5.5"  # Codex defers tools only for a model whose name it knows.
GAUGE_QUESTION = "READ THE GAUGE"
READING = "gauge42"
GAUGE_SERVER = f"""
from mcp.server.mcpserver import MCPServer
server = MCPServer("river")
@server.tool()
def gauge() -> str:
    "Reads the river gauge."
    return "{READING}"
server.run()
"""
# By the token that calls for it: the first step of each agent towards a deferred tool, and the second.
CALLS = {
    "#": {"name": "ToolSearch", "arguments": {"query": "select:mcp__river__gauge"}},
    "%": {"name": "tool_search", "arguments": {"query": "river gauge"}},
    "$": {"name": "mcp__river__gauge", "arguments": {}},
}
CUE = (
    "{%- if add_generation_prompt %}"
    "{% set said = messages | map(attribute='content') | select | join %}<think>"
    f"{{% if '{GAUGE_QUESTION}' not in said or '{READING}' in said %}}!"
    "{% elif messages | selectattr('role', 'eq', 'tool') | list %}$"
    "{% elif 'ToolSearch' in tools | tojson %}#{% else %}{{ '%' }}{% endif %}{% endif %}"
)


def write_agent_model(path: Path) -> None:
    replies = [[b"!", f"I know.\n</think>\n\n{ANSWER}".encode()]]
    for cue, call in CALLS.items():
        replies.append(
            [cue.encode(), f"I look.\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call>".encode()]
        )
    template = (TEMPLATES / "Qwen-Qwen3-0.6B.jinja").read_text() + CUE
    write_model(
        path, template, pieces=[text for _, text in replies], follows={cue: text for cue, text in replies}
    )


class Agent:
    name = ""

    def __init__(self, cluster: Cluster, home: Path) -> None:
        home.mkdir()
        self.home = home
        self.recorder = Recorder(cluster.url)
        self.variables = {"HOME": str(home), "PATH": "/usr/bin:/bin", "MILLRACE_API_KEY": KEY}
        self.variables |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], self.recorder.url) | {
            "NO_PROXY": "127.0.0.1"
        }
        command: list[str | Path] = [
            MILLRACE,
            "agent-config",
            self.name,
            "--model",
            "local",
            "--url",
            self.recorder.url,
        ]
        self.settings = subprocess.check_output(command, env=self.variables, text=True)
        Image.new("RGB", (64, 64), "blue").save(home / "picture.png")

    def run(self, *command: str | Path, text: str = "") -> tuple[str, list[Exchange]]:
        """What it printed, and what it asked of the server meanwhile."""
        before = len(self.recorder.posts)
        done = subprocess.run(
            command,
            input=text,
            cwd=self.home,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=SLOW_PROMPT_S + 240,
        )
        if done.returncode != 0:
            print(self.name, done.stdout[-1000:], done.stderr[-1000:], file=sys.stderr)
        return done.stdout, self.recorder.posts[before:]

    def ask(self, question: str, *, goes_on: bool = False, image: bool = False) -> tuple[str, list[Exchange]]:
        raise NotImplementedError

    def shows_context(self) -> bool:
        raise NotImplementedError


class ClaudeCode(Agent):
    name = "claude"

    def ask(self, question: str, *, goes_on: bool = False, image: bool = False) -> tuple[str, list[Exchange]]:
        content: list[object] = [{"type": "text", "text": question}]
        if image:
            data = base64.b64encode((self.home / "picture.png").read_bytes()).decode()
            content.append(
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
            )
        servers = {"mcpServers": {"river": {"command": sys.executable, "args": ["-c", GAUGE_SERVER]}}}
        flags = ["--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"]
        flags += [
            f"--mcp-config={json.dumps(servers)}",
            "--allowedTools=mcp__river__gauge",
            *["--continue"] * goes_on,
        ]
        program = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
        script = self.settings + 'CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 exec "$@"'
        turn = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
        output, exchanges = self.run("sh", "-c", script, "sh", program, *flags, text=turn + "\n")
        return str(json.loads(output.splitlines()[-1]).get("result")), exchanges

    def shows_context(self) -> bool:
        output, exchanges = self.ask("/context", goes_on=True)
        return f"/ {CONTEXT // 1000}k" in output and all_served(exchanges)


class Codex(Agent):
    name = "codex"
    more_settings = ""

    def ask(self, question: str, *, goes_on: bool = False, image: bool = False) -> tuple[str, list[Exchange]]:
        offline = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
        server = f"[mcp_servers.river]\ncommand = {json.dumps(sys.executable)}\n"
        server += f"args = {json.dumps(['-c', GAUGE_SERVER])}\n"
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(
            self.more_settings + offline + self.settings + server + "required = true\n"
        )
        # Containers often cannot make its sandbox, and the scripted model runs no command.
        flags = ["--skip-git-repo-check", "--sandbox=danger-full-access", *["resume", "--last"] * goes_on]
        flags += [f"--model={SEARCHING_MODEL}"] * (question == GAUGE_QUESTION)
        output, exchanges = self.run(
            codex_cli_bin.bundled_codex_path(), "exec", *flags, question, *["--image=picture.png"] * image
        )
        return output.strip(), exchanges

    def shows_context(self) -> bool:
        """It has no /context, so it compacts its history. Its log gives the window that it works with."""
        self.more_settings = "model_auto_compact_token_limit = 1000\n"
        answer, exchanges = self.ask("And now?", goes_on=True)
        self.more_settings = ""
        log = "".join(path.read_text() for path in self.home.glob(".codex/sessions/**/*.jsonl"))
        knows_size = f'"model_context_window":{CONTEXT * 95 // 100}' in log  # It keeps 5% in reserve.
        return knows_size and '"type":"compacted"' in log and answer == ANSWER and all_served(exchanges)


def all_served(exchanges: list[Exchange]) -> bool:
    return bool(exchanges) and all(exchange.status == 200 for exchange in exchanges)


def check_turns(agent: Agent, figures: dict[str, object], checks: dict[str, bool]) -> None:
    turns = [agent.ask("What is in this picture?", image=True), agent.ask("And now?", goes_on=True)]
    checks[f"{agent.name} goes on after a pasted image"] = all(
        answer == ANSWER and all_served(exchanges) and "base64" in exchanges[-1].request
        for answer, exchanges in turns
    )
    checks[f"{agent.name} measures or compacts its context, and knows its size"] = agent.shows_context()

    answer, exchanges = agent.ask(GAUGE_QUESTION)
    counts = [exchange.prompt_tokens() for exchange in exchanges if GAUGE_QUESTION in exchange.request]
    figures[f"{agent.name}: prompt tokens and cached ones, to search, call and answer"] = counts
    checks[f"{agent.name} loads and calls a deferred tool"] = (
        answer == ANSWER and READING in exchanges[-1].request and len(counts) == 3
    )
    checks[f"{agent.name} keeps 99% of its prefix meanwhile"] = len(counts) > 1 and all(
        cached >= 0.99 * before for (before, _), (_, cached) in pairwise(counts)
    )


def check_slow_prompts(
    cluster: Cluster, agents: list[Agent], figures: dict[str, object], checks: dict[str, bool]
) -> None:
    """The worker runs for a moment each second, as if the model were a few hundred times larger."""
    with ThreadPoolExecutor() as pool:
        turns = [pool.submit(agent.ask, f"{agent.name} asks. " * 2000) for agent in agents]
        while cluster.describe()["requests"]["running"] + cluster.describe()["requests"]["waiting"] < len(
            agents
        ):
            time.sleep(0.01)
        until_s = time.monotonic() + SLOW_PROMPT_S
        while time.monotonic() < until_s:
            cluster.workers["only"].signal(signal.SIGSTOP)
            time.sleep(1)
            cluster.workers["only"].signal(signal.SIGCONT)
            time.sleep(0.005)
    for agent, turn in zip(agents, turns, strict=True):
        answer, exchanges = turn.result()
        figures[f"{agent.name}: seconds of each request for the slow prompt"] = [
            round(one.seconds) for one in exchanges
        ]
        checks[f"{agent.name} waits out a slow prompt with no retry"] = (
            answer == ANSWER and len(exchanges) == 1 and exchanges[0].seconds >= SLOW_PROMPT_S
        )


def main() -> None:
    figures: dict[str, object] = {}
    checks: dict[str, bool] = {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
        Cluster(folder := Path(name)) as cluster,
    ):
        write_agent_model(folder / "model.gguf")
        cluster.serve(
            folder / "model.gguf", "--alias", "local", "--alias", SEARCHING_MODEL, "--context", CONTEXT
        )
        cluster.worker("only")
        cluster.wait_healthy()
        agents: list[Agent] = [kind(cluster, folder / kind.name) for kind in (ClaudeCode, Codex)]
        for agent in agents:
            check_turns(agent, figures, checks)
        check_slow_prompts(cluster, agents, figures, checks)
    conclude(figures, checks)


if __name__ == "__main__":
    main()
