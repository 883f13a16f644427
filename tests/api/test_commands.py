"""millrace bench, status and chat, and /metrics."""

import json
import os
import shutil
import subprocess

import pytest
import tomllib

from tests import checkpoints
from tests.api.sample_cluster import HOSTILE_NAME, sample_cluster
from tests.api.scripted import MODEL, ROOT, Scripted


@pytest.fixture
def run(millrace, server):
    def run(command, *arguments, status=0, url=server.url, **options):
        words = [millrace, command, "--url", url, *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=60, **options)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return run


def test_bench_counts_tokens_and_never_repeats_a_prompt(run, server):
    server.script(step_us=2000)
    result = run(
        "bench", "--concurrency", 8, "--requests", 24, "--prompt-tokens", 16, "--output-tokens", 20, "--json"
    )
    prompts = [tuple(generation["prompt"]) for generation in server.seen()["generations"]]
    assert len(set(prompts)) == 24 and {len(prompt) for prompt in prompts} == {16}
    assert (result["requests_completed"], result["requests_failed"], result["output_tokens"]) == (24, 0, 480)
    assert result["decode_tokens_per_s"] == pytest.approx(480 / result["duration_s"])
    assert result["duration_s"] > 3 * 19 * 0.002  # Three waves of eight.
    for key in ("ttft_s", "token_gap_s"):
        assert result[key]["mean"] > 0 and result[key]["p50"] <= result[key]["p95"] <= result[key]["p99"]


def test_bench_replays_lengths_at_a_rate(run, server, tmp_path):
    path = tmp_path / "lengths.csv"
    path.write_bytes("\ufeffMy trace\r\n\r\nOutput Tokens;Input Tokens\r\n3;10\r\n5;20\r\n".encode())
    assert "3 requests completed" in run("bench", "--rate", 200, "--requests", 3, "--lengths", path)
    lengths = [(len(one["prompt"]), one["max_tokens"]) for one in server.seen()["generations"]]
    assert sorted(lengths) == [(10, 3), (10, 3), (20, 5)]
    path.write_text("input_tokens,output_tokens\n1,2\n3,-4\n")
    assert "lengths.csv:3" in run("bench", "--lengths", path, status=2)


@pytest.mark.parametrize(
    ("script", "cause"), [({"fail_after": 3}, "no longer fits"), ({"capacity": 0}, "429")]
)
def test_bench_counts_a_broken_stream_as_failed(run, server, script, cause):
    server.script(**script)
    result = run("bench", "--chat", "--requests", 4, "--json", status=1)
    assert (result["requests_failed"], result["decode_tokens_per_s"]) == (4, 0)
    assert cause in next(iter(result["failures"]))


def test_commands_take_the_key_from_the_environment_and_name_a_dead_server(run):
    with Scripted(api_key="secret") as server:
        assert "$MILLRACE_API_KEY" in run("chat", "Hi", url=server.url, status=1)
        keyed = os.environ | {"MILLRACE_API_KEY": "secret"}
        assert "Hello there." in run("chat", "Hi", url=f"{server.url}/v1/", env=keyed)
    assert server.url in run("status", url=server.url, status=1)


def test_chat_keeps_the_conversation_and_disarms_escapes(run, server):
    server.script(reply="One\n\x1b[2Jtwo")
    shown = run("chat", "--system", "Be brief.", input="first\n\nsecond\n/clear\nthird\n")
    assert "\x1b" not in shown and shown.count("One\n") == 3 and "upper > lower" in shown
    prompts = [checkpoints.tokenizer("qwen3").decode(one["prompt"]) for one in server.seen()["generations"]]
    assert ["first" in prompt for prompt in prompts] == [True, True, False]
    assert all("Be brief." in prompt for prompt in prompts) and "two" in prompts[1]


def test_agent_config_gives_each_agent_the_servers_context(run, server):
    server.script(cluster={"state": "serving", "context": 40_000})
    codex = tomllib.loads(run("agent-config", "codex", "--api-key", "a-secret"))
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], codex["model_context_window"]) == (MODEL, 40_000)
    assert (provider["base_url"], provider["env_key"]) == (f"{server.url}/v1", "MILLRACE_API_KEY")

    exports = run("agent-config", "claude", "--api-key", "a-secret", url=f"{server.url}/v1")
    script = exports + "echo $ANTHROPIC_BASE_URL $CLAUDE_CODE_MAX_CONTEXT_TOKENS $ANTHROPIC_AUTH_TOKEN"
    shown = subprocess.check_output(["/bin/sh", "-c", script], env={"MILLRACE_API_KEY": "own"}, text=True)
    assert shown.split() == [server.url, "40000", "own"] and "a-secret" not in exports

    opencode = run("agent-config", "opencode", "--json")["provider"]["millrace"]
    assert opencode["models"][MODEL]["limit"]["context"] == 40_000 and "apiKey" not in opencode["options"]

    assert "'a&b' is not served" in run("agent-config", "codex", "--model", "a&b", status=1)
    server.script(cluster={"state": "waiting"})
    assert "context is not known" in run("agent-config", "codex", status=1)


def test_status(run, server):
    cluster = sample_cluster(4)
    cluster["nodes"][1]["name"] = "\x1b[31mred"
    server.script(cluster=cluster)
    shown = run("status")
    assert "\x1b" not in shown and "[0, 20)" in shown and "bottleneck" in shown and "lost" in shown
    assert run("status", "--json")["nodes"] == [node | {"model": MODEL} for node in cluster["nodes"]]
    assert run("status", "--export") == "version = 1\n"
    server.script(cluster={"state": "waiting"})
    assert "No worker has joined" in run("status", status=1)


def test_metrics_count_what_was_served():
    with Scripted() as server:
        server.complete(prompt=[1, 2, 3], max_tokens=10, ignore_eos=True)
        server.complete(max_tokens=0)
        lines = server.http.get("/metrics").text.replace(',model_name="owner/model"', "").splitlines()
    samples = dict(line.replace('{model_name="owner/model"}', "").split() for line in lines if line[0] != "#")
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 10,
        'request_success_total{finished_reason="length"}': 1,
        'http_responses_total{status="400"}': 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 9,
    }
    assert {name: float(samples[f"millrace_{name}"]) for name in expected} == expected


def test_promtool_accepts_the_metrics(server):
    promtool = shutil.which("promtool") or shutil.which("promtool", path=ROOT / "build" / "deps")
    if not promtool:
        pytest.skip("promtool is not installed")
    server.script(cluster=sample_cluster(4))
    server.complete()
    metrics = server.http.get("/metrics").text
    assert json.dumps(HOSTILE_NAME) in metrics
    done = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
