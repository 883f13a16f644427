"""`plan` and `simulate` with agents' conversations, and the devices that `plan --want` finds."""

import json
import subprocess

import pytest

from tests.plan.test_buying import HOME, QUICK

MODEL = ("--model", "qwen3-30b-a3b", "--quantize", "q4_k_m")
HEADER = "conversation,pause_s,prompt_tokens,kept_tokens,output_tokens\n"


@pytest.fixture
def turns(tmp_path):
    """Six conversations of ten turns, which start at 20,000 tokens and grow by 1,000."""
    rows = [
        f"{name},{5 * bool(turn)},{20_000 + 1000 * turn},{bool(turn) * (19_000 + 1000 * turn)},200\n"
        for name in "abcdef"
        for turn in range(10)
    ]
    (tmp_path / "turns.csv").write_text(HEADER + "".join(rows))
    return tmp_path / "turns.csv"


def test_a_plan_gives_an_agents_turn_and_its_tiers(plan, run_plan, turns):
    planned = plan(HOME, *MODEL, *QUICK, "--conversations", turns)
    agents = planned["agents"]
    assert 0 < agents["first_token_s"] < agents["turn_s"] and agents["agents"] > 1
    assert agents["too_long_share"] == 0 and agents["conversation_tokens"] == pytest.approx(29_000)
    # Each of the 48 layers keeps 2,048 bytes for a token.
    assert 0.2 < agents["disk_bytes_per_conversation"] / (29_000 * 48 * 2048) <= 2.1
    shorter = plan(HOME, *MODEL, *QUICK, "--conversations", turns, "--scale", 10)["agents"]
    assert shorter["turn_s"] < agents["turn_s"] / 5
    text = run_plan(HOME, *MODEL, *QUICK, "--conversations", turns, "--context", 25_000).stdout
    assert "median turn takes" in text and "--kv-disk" in text and "50% of the turns are longer" in text


def test_a_simulated_replay_computes_only_new_tokens_even_if_memory_is_short(plan, millrace, turns, tmp_path):
    cluster = tmp_path / "one.toml"
    cluster.write_text('[[machines]]\ndevice = "RTX 4090"\nmemory = "23GB"\n')
    plan(cluster, *MODEL, *QUICK, "--conversations", turns, "--context", 32_768, "-o", "plan.json")
    command = [
        millrace,
        "simulate",
        cluster,
        "--plan",
        tmp_path / "plan.json",
        "--conversations",
        turns,
        "--json",
    ]
    result = json.loads(subprocess.check_output(command))
    assert (result["requests_completed"], result["requests_failed"]) == (60, 0)
    assert result["duration_s"] > 9 * 5 and result["restored_tokens"] > 29_000
    assert 6 * 29_000 <= result["computed_tokens"] <= 1.05 * 6 * 29_000


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ("a,0,10,0,5\na,1,20,30,5\n", "turns.csv:3: kept_tokens is more"),
        ("a,-1,10,0,5\n", "turns.csv:2: the pause"),
        ("a,0,ten,0,5\n", "turns.csv:2"),
        ("", "no turns"),
        ("a,0,9000000,0,5\n", "fits the context"),
    ],
)
def test_a_bad_file_of_conversations_is_refused_with_its_place(run_plan, turns, rows, complaint):
    turns.write_text(HEADER + rows)
    done = run_plan(HOME, *MODEL, *QUICK, "--conversations", turns)
    assert done.returncode == 2 and complaint in done.stderr


def test_the_devices_for_a_wanted_speed_come_cheapest_first(plan, run_plan, tmp_path):
    (tmp_path / "prices.csv").write_text("device,price\nH100,25000\nrtx 3090,700\nRTX 4090,1600\n")
    offers = plan(*MODEL, "--want", 60, "--context", 32_768, "--prices", "prices.csv")["offers"]
    assert [offer["device"] for offer in offers[:3]] == ["RTX 3090", "RTX 4090", "H100"]
    assert offers[0]["price"] == 700 * offers[0]["count"] and offers[3]["price"] is None
    assert min(offer["single_stream_tokens_per_s"] for offer in offers) >= 60
    assert len(plan(*MODEL, "--want", 120, "--context", 32_768)["offers"]) < len(offers)
    assert "No 8 devices" in run_plan(*MODEL, "--want", 100_000).stdout

    (tmp_path / "prices.csv").write_text("device,price\nH100,1\nAbacus,2\n")
    done = run_plan(*MODEL, "--want", 60, "--prices", "prices.csv")
    assert done.returncode == 2 and "prices.csv:3: 'Abacus'" in done.stderr
    assert "CLUSTER is required" in run_plan(*MODEL).stderr


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ("RTX 3090;2.500\n", "prices.csv:2: the '.' in \"2.500\" could mark thousands"),
        ("RTX 3090;2,500\n", "prices.csv:2: the ',' in \"2,500\" could mark thousands"),
        ("", "prices.csv: there are no prices"),
        ("RTX 3090;2.500\nH100;19.75\n", 2.5),
        ("RTX 3090;2,5000\n", 2.5),
        ("RTX 3090;0.250\n", 0.25),
    ],
)
def test_a_price_is_read_as_it_was_meant_or_refused(run_plan, tmp_path, rows, outcome):
    (tmp_path / "prices.csv").write_text("device;price\n" + rows)
    done = run_plan(*MODEL, "--want", 60, "--context", 32_768, "--prices", "prices.csv", "--json")
    if isinstance(outcome, str):
        assert done.returncode == 2 and outcome in done.stderr
    else:
        cheapest = json.loads(done.stdout)["offers"][0]
        assert cheapest["price"] == outcome * cheapest["count"]
