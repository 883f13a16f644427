"""What someone who is choosing machines asks of `plan`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.planning.regions import found_over_planted

HOME = Path(__file__).resolve().parents[2] / "examples" / "clusters" / "home.toml"
QUICK = ("--time-limit", "1s")


@pytest.fixture
def machines(tmp_path):
    def write(*devices):
        path = tmp_path / "machines.toml"
        path.write_text(
            "".join(f'[[machines]]\nname = "m{i}"\ndevice = "{name}"\n' for i, name in enumerate(devices))
        )
        return path

    return write


def test_an_expert_model_on_a_mac_is_near_its_published_speed(run_plan, machines):
    text = run_plan(machines("M2 Ultra"), "--model", "qwen3-30b-a3b", "--quantize", "q8_0", *QUICK).stdout
    assert float(re.search(r"One stream +([\d.]+)", text)[1]) == pytest.approx(79, rel=0.2)
    assert text.index("One stream") < text.index("8 users") < text.index("Throughput")
    assert "the speed of M2 Ultra is estimated" in text
    assert int(re.search(r"one more M2 Ultra: about (\d+)%", text)[1]) > 50


@pytest.mark.parametrize(
    ("mix", "gigabytes"), [("Q4_K_M", 4.92), ("q5_k_m", 5.73), ("q6_k", 6.60), ("q3_k_m", 4.02)]
)
def test_a_gguf_type_has_the_size_of_the_published_file(plan, machines, mix, gigabytes):
    [node] = plan(machines("RTX 4090"), "--model", "llama3.1-8b", "--quantize", mix, "--objective", "flow")[
        "nodes"
    ]
    assert node["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.02)


def test_q8_kv_holds_nearly_twice_the_tokens(plan, machines):
    flags = [
        machines("RTX 4090"),
        "--model",
        "llama3.1-8b",
        "--objective",
        "flow",
        "--context",
        4096,
        "--kv-type",
    ]
    small, large = (plan(*flags, kind)["nodes"][0]["kv_tokens"] for kind in ("q8_0", "f16"))
    assert small / large == pytest.approx(32 / 17, rel=0.01)


def test_a_plan_for_a_few_users_serves_them_better(plan, tmp_path):
    flags = [HOME, "--model", "qwen3-8b", "--quantize", "q4_k_m"]
    own = plan(*flags, "--concurrency", 2)["predicted"]["at_concurrency"]
    plan(*flags, "--one-pipeline", "-o", "all.json")
    other = plan(HOME, "--from", "all.json", "--concurrency", 2)["predicted"]["at_concurrency"]
    assert own["users"] == other["users"] == 2
    assert own["decode_tokens_per_s"] > 1.2 * other["decode_tokens_per_s"]


def test_each_way_to_fit_does_fit(run_plan, machines):
    flags = {"--model": "llama3.1-8b", "--quantize": "q8_0", "--context": "28672"}

    def attempt(changed):
        return run_plan(machines("RTX 3060"), "--objective", "flow", *sum((flags | changed).items(), ()))

    ways = dict(re.findall(r"^ +(--\S+) (\S+)$", attempt({}).stderr, re.MULTILINE))
    assert set(ways) == {"--kv-type", "--context", "--quantize"}
    for flag, value in ways.items():
        assert attempt({flag: value}).returncode == 0


def test_a_plan_remembers_its_model_and_settings(millrace, plan, run_plan, tmp_path):
    flags = ["--model", "qwen3-32b", "--quantize", "q4_k_m", "--context", "8192", "--kv-type", "q8_0"]
    made = plan(HOME, *flags, *QUICK, "-o", "plan.json")
    command = [millrace, "simulate", HOME, "--plan", tmp_path / "plan.json", "--requests", "20", "--json"]
    assert subprocess.check_output(command) == subprocess.check_output(command + flags)
    assert (
        "was made for qwen3-32b"
        in run_plan(HOME, "--from", "plan.json", "--model", "qwen3.5-27b", *QUICK).stderr
    )
    (tmp_path / "plan.json").write_text(json.dumps(made | {"settings": {"context": "wide"}}))
    refused = run_plan(HOME, "--from", "plan.json", "--model", "qwen3-32b")
    assert refused.returncode == 2 and "plan.json: settings: --context" in refused.stderr


def test_a_profile_of_another_model_is_named(run_plan):
    run_plan(HOME, "--model", "qwen3-8b", "--objective", "flow", "--write-cluster", "costs.toml", *QUICK)
    for flags, warns in [
        (["qwen3-8b"], False),
        (["qwen3-8b", "--quantize", "q8_0"], True),
        (["llama2-7b"], True),
    ]:
        done = run_plan("costs.toml", "--objective", "flow", *QUICK, "--model", *flags)
        assert ("was measured with qwen3-8b f16" in done.stderr) == warns


def test_two_models_share_a_pool_by_demand(plan, machines):
    flags = [
        machines(*["RTX 4090"] * 4),
        "--model",
        "qwen3-8b",
        "--model",
        "llama3.1-8b",
        "--quantize",
        "q8_0",
    ]
    plans = plan(*flags, "--demand", "3,1", "--time-limit", "3s")["plans"]
    first, second = (one["predicted"]["decode_tokens_per_s"] for one in plans)
    assert 2 < first / second < 4.5
    for nodes in zip(*(one["nodes"] for one in plans), strict=True):
        assert sum(node["time_share"] for node in nodes) <= 1
        assert sum(node.get("weight_bytes", 0) for node in nodes) < 24e9


@pytest.mark.parametrize("seed", range(3))
def test_the_search_is_never_below_a_planted_layout(seed, tmp_path):
    assert found_over_planted(seed, tmp_path) >= 1 - 1e-6
