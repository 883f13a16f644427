import json
import subprocess

import pytest

CLUSTER = 'network = { bandwidth = "1Gbit/s", latency = "1ms" }\n'


def simulate(millrace, *arguments, status=0):
    done = subprocess.run(
        [millrace, "simulate", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def helix(millrace, shared):
    """Runs one of Helix's clusters with its profiles and request lengths."""

    def run(cluster, model, layout, *flags):
        data = shared / "helix"
        inputs = [data / "clusters" / f"{cluster}.ini", "--model", model.replace("_", "-"), "--plan", layout]
        costs = [
            "--profiles",
            data / "profiles" / model,
            "--lengths",
            data / "traces" / "azure_conv_lengths.csv",
        ]
        return json.loads(simulate(millrace, *inputs, *costs, *flags, "--json").stdout)

    return run


@pytest.fixture
def published(helix, shared):
    """Decode tokens/s of a published layout in the published window."""

    def run(cluster, model, mix, policy, *flags):
        layout = shared / "helix" / "layouts" / f"{cluster}-{model}" / f"{policy}.ini"
        capacities = ["--capacities", shared / "helix" / "capacities" / f"{model}-{mix}.csv"] if mix else []
        window = ["--policy", policy, "--warmup", "60s", "--duration", "600s"]
        return helix(cluster, model, layout, *capacities, *window, *flags)["decode_tokens_per_s"]

    return run


def test_helix_policy_reproduces_the_three_chains(published):
    chains = [published(f"single24_{gpu}", "llama1_30b", None, "helix") for gpu in ("a100", "l4", "t4")]
    assert sum(chains) == pytest.approx(339.6, rel=0.02)


@pytest.mark.parametrize(
    ("cluster", "mix", "expected"),
    [("single24", "mix24", 252.1), ("geo24", "mix24", 98.0), ("hetero42", "mix42", 645.6)],
)
def test_helix_policy_reproduces_branching_layouts(published, cluster, mix, expected):
    assert published(cluster, "llama2_70b", mix, "helix") == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(
    ("cluster", "concurrency", "expected"),
    [("single24", 180, 124.7), ("geo24", 180, 51.9), ("hetero42", 500, 473.2)],
)
def test_swarm_policy_reproduces_its_figures(published, cluster, concurrency, expected):
    result = published(cluster, "llama2_70b", None, "swarm", "--concurrency", concurrency)
    assert result == pytest.approx(expected, rel=0.05)


@pytest.fixture
def chain(shared, tmp_path):
    """All of single24 as one chain, with layers in proportion to speed."""
    lines = (shared / "helix" / "clusters" / "single24.ini").read_text().splitlines()
    counts = [
        {"A100": 8, "L4": 3, "T4": 2}[line.split("=")[1].strip()] for line in lines if line.startswith("type")
    ]
    nodes = [{"name": str(i), "layers": [sum(counts[:i]), sum(counts[: i + 1])]} for i in range(len(counts))]
    path = tmp_path / "chain.json"
    path.write_text(json.dumps({"version": 1, "nodes": nodes}))
    return path


def test_our_scheduler_fills_kv_and_drops_nothing(helix, chain):
    result = helix("single24", "llama2_70b", chain)
    assert result["decode_tokens_per_s"] >= 645
    assert result["requests_failed"] == 0
    assert 0.9 < max(node["peak_kv_share"] for node in result["nodes"]) <= 1

    partly = helix("single24", "llama2_70b", chain, "--kv-fill", "0.85")
    assert max(node["peak_kv_share"] for node in partly["nodes"]) <= 0.85


def test_slices_grow_where_small_ones_cost_as_much(helix, chain):
    """Still above Helix's published rate. Slices of a few tokens would give about a quarter of it."""
    assert helix("single24", "llama2_70b", chain, "--bill-slices", 250)["decode_tokens_per_s"] > 252.1


def test_our_scheduler_beats_helix_latency_at_its_online_load(helix, shared, chain):
    arrivals = shared / "helix" / "traces" / "azure_conv_arrivals.csv"
    result = helix(
        "single24", "llama2_70b", chain, "--arrivals", arrivals, "--rate", 700 / 995.53, "--warmup", "0s"
    )
    assert result["token_gap_s"]["p50"] < 0.75 * 0.98
    assert result["token_gap_s"]["p95"] < 0.75 * 3.19
    assert result["ttft_s"]["p95"] < 0.75 * 4.41


@pytest.fixture
def pair(tmp_path):
    """Two catalogue devices, one with a name that would be markup."""
    names = ["</script><b>first", 'se"cond']
    cluster = tmp_path / "cluster.toml"
    cluster.write_text(
        CLUSTER + "".join(f"[[machines]]\nname = '{name}'\ndevice = 'H100'\n" for name in names)
    )
    layout = tmp_path / "plan.json"
    nodes = [{"name": names[0], "layers": [0, 30]}, {"name": names[1], "layers": [30, 60]}]
    layout.write_text(json.dumps({"version": 1, "nodes": nodes}))
    return [cluster, "--model", "llama1-30b", "--plan", layout]


def test_the_same_seed_gives_the_same_bytes(millrace, pair, tmp_path):
    def outputs(seed):
        files = ["--trace", tmp_path / "trace.json", "--report", tmp_path / "run.html"]
        done = simulate(
            millrace, *pair, "--rate", 1, "--warmup", "10s", "--duration", "60s", "--seed", seed, *files
        )
        return done.stdout, files[1].read_text(), files[3].read_text()

    first = outputs(1)
    assert outputs(1) == first
    assert all(one != other for one, other in zip(outputs(2), first, strict=True))
    assert "</script><b>" not in first[2]


def test_the_trace_adds_up_to_the_busy_time(millrace, pair, tmp_path):
    trace = tmp_path / "trace.json"
    done = simulate(millrace, *pair, "--concurrency", 4, "--requests", 12, "--trace", trace, "--json")
    result = json.loads(done.stdout)
    assert result["requests_completed"] == 12
    events = json.loads(trace.read_text())["traceEvents"]
    for track, node in enumerate(result["nodes"], start=1):
        label, *runs = (event for event in events if event.get("tid") == track)
        assert label["args"]["name"].startswith(node["name"])
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in zip(runs, runs[1:], strict=False))
        busy_s = sum(run["dur"] for run in runs) / 1e6
        assert busy_s == pytest.approx(node["busy_share"] * result["duration_s"], rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--duration", "60"], "--duration"),
        (["--duration", "0s"], "above 0"),
        (["--policy", "fastest"], "shortest-queue"),
        (["--rate", "1", "--concurrency", "2"], "excludes"),
        (["--kv-fill", "85"], "at most 1"),
        (["--policy", "swarm", "--kv-fill", "0.5"], "--policy millrace"),
        (["--prompt-tokens", "9000000", "--output-tokens", "1"], "no request fits"),
        (["--arrivals", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_flags_name_the_cause(millrace, pair, flags, message):
    done = simulate(millrace, *pair, *flags, status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_a_few_users_of_an_expert_model_get_more_than_one_and_do_not_wait(millrace, tmp_path):
    cluster, plan = tmp_path / "boxes.toml", tmp_path / "plan.json"
    cluster.write_text(
        'network = { bandwidth = "25Gbit/s", latency = "0.1ms" }\n'
        'devices = [{ name = "Box", memory = "128GB", memory_bandwidth = "273GB/s", tflops = 100 }]\n'
        'machines = [{ device = "Box", count = 2 }]\n'
    )
    inputs = [cluster, "--model", "qwen3-235b-a22b", "--quantize", "q4_0", "--context", "40000"]
    subprocess.run([millrace, "plan", *inputs, "-o", plan], check=True, capture_output=True)
    one, four = (
        json.loads(simulate(millrace, *inputs, "--plan", plan, "--concurrency", users, "--json").stdout)
        for users in (1, 4)
    )
    assert four["decode_tokens_per_s"] > 2 * one["decode_tokens_per_s"]
    assert four["ttft_s"]["p50"] < 1.5 * one["ttft_s"]["p50"]


def test_a_dense_model_on_branching_routes_keeps_its_small_slices(helix, shared):
    """With an expert model's slices, this layout gives 165 tokens/s."""
    layout = shared / "helix" / "layouts" / "geo24-llama2_70b" / "helix.ini"
    assert helix("geo24", "llama2_70b", layout)["decode_tokens_per_s"] > 280
