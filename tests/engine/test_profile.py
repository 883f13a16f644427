"""`millrace profile`, as a user runs it."""

import json
import subprocess

import checkpoints
import pytest


@pytest.fixture
def run(millrace, tmp_path, monkeypatch):
    monkeypatch.setenv("MILLRACE_HOME", str(tmp_path / "home"))
    return lambda *words: subprocess.run([millrace, *words], cwd=tmp_path, capture_output=True, text=True)


def test_the_planner_reads_what_it_writes(run, tmp_path):
    model = checkpoints.checkpoint("qwen3moe")
    done = run(
        "profile", model, "--threads", "1", "--duration", "200ms", "-o", "costs", "--type", "desk", "--json"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "costs/desk/profile.json").read_text())

    (tmp_path / "home.toml").write_text(
        'network = { bandwidth = "1Gbit/s", latency = "1ms" }\n'
        'machines = [{ device = "desk", memory = "1GB" }]\n'
    )
    plan = run("plan", "home.toml", "--model", model, "--profiles", "costs", "--objective", "flow", "--json")
    assert plan.returncode == 0, plan.stderr
    assert json.loads(plan.stdout)["flow_tokens_per_s"] > 0


def test_a_built_in_shape_needs_no_weights(run):
    done = run("profile", "llama2-7b", "--quantize", "q4_0", "--threads", "1", "--duration", "100ms")
    assert done.returncode == 0, done.stderr
    assert "q4_0" in done.stdout
    assert "decode tokens/s" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "abacus"], "no device 'abacus'"),
        (["--duration", "5"], "--duration"),
        (["--type", "../up"], "--type"),
        (["--kv-type", "q3"], "q8_0"),
        (["--threads", "0"], "--threads"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    done = run("profile", "llama2-70b", *flags)
    assert done.returncode == 2
    assert message in done.stderr
