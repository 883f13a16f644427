"""The planner forms groups where links allow, and the simulator models them and drafts."""

import json
import subprocess

import pytest

BOX = 'devices = [{ name = "box", memory = "32GB", memory_bandwidth = "60GB/s", tflops = 1 }, \
{ name = "half", memory = "32GB", memory_bandwidth = "30GB/s", tflops = 0.5 }]\n'
MODEL = ["--model", "llama3.1-8b", "--quantize", "q8_0", "--time-limit", "3s"]


@pytest.fixture
def boxes(tmp_path):
    def write(latency="0.1ms", devices=("box", "box"), memory="30GB", regions="aaaa"):
        machines = [
            f'{{ name = "m{i}", device = "{device}", memory = "{memory}", region = "{regions[i]}" }}'
            for i, device in enumerate(devices)
        ]
        path = tmp_path / "cluster.toml"
        path.write_text(
            f'{BOX}network = {{ bandwidth = "10Gbit/s", latency = "{latency}" }}\n'
            'between_regions = { bandwidth = "200Mbit/s", latency = "4ms" }\n'
            f"machines = [{', '.join(machines)}]\n"
        )
        return path

    return write


def groups(result):
    return [node.get("group") for node in result["nodes"]]


def one_stream(result):
    return result["predicted"]["single_stream_tokens_per_s"]


def test_a_fast_link_makes_a_group_and_a_slow_one_says_why_not(plan, boxes):
    grouped = plan(boxes(), *MODEL, "--objective", "balanced")
    apart = plan(boxes(), *MODEL, "--objective", "balanced", "--tensor-parallel", "off")
    assert groups(grouped) == [1, 1] and groups(apart) == [None, None]
    assert 1.5 < one_stream(grouped) / one_stream(apart) < 2
    assert grouped["predicted"]["single_stream_ttft_s"] < 0.7 * apart["predicted"]["single_stream_ttft_s"]
    assert grouped["nodes"][0]["weight_bytes"] < 0.51 * apart["nodes"][0]["weight_bytes"]

    far = plan(boxes("5ms"), *MODEL, "--objective", "balanced")
    assert groups(far) == [None, None] and "no link is fast enough" in far["choice"]
    forced = plan(boxes("5ms"), *MODEL, "--tensor-parallel", 2)
    assert groups(forced) == [1, 1] and one_stream(forced) < one_stream(far)


def test_shares_follow_speed(plan, boxes):
    result = plan(boxes(devices=("half", "box")), *MODEL, "--objective", "latency")
    assert [node["share"] for node in result["nodes"]] == [2, 5]


def test_two_fast_pairs_joined_by_wifi_become_two_groups_in_a_pipeline(plan, boxes):
    result = plan(boxes(devices=["box"] * 4, memory="3GB", regions="abab"), *MODEL, "--objective", "balanced")
    assert groups(result) == [1, 2, 1, 2]
    layers = [node["layers"] for node in result["nodes"]]
    assert layers[:2] == layers[2:] and min(layers)[1] == max(layers)[0]
    assert all(node["weight_bytes"] < 3e9 for node in result["nodes"])


def test_an_architecture_that_cannot_be_divided_says_so(plan, boxes):
    result = plan(boxes(), "--model", "distilbert/distilgpt2", "--tensor-parallel", 2)
    assert groups(result) == [None, None] and "cannot divide the gpt2 architecture" in result["choice"]


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"layers": [0, 16], "group": 1}, "nodes[1]: the members of group 1 must have the same layers"),
        ({"layers": [0, 32], "group": "a"}, 'nodes[1]: "group" must be'),
        ({"layers": [0, 32], "group": 1, "share": 0}, 'nodes[1]: "share" must be'),
    ],
)
def test_a_bad_group_in_a_layout_is_refused(run_plan, boxes, tmp_path, second, complaint):
    nodes = [{"name": "m0", "layers": [0, 32], "group": 1}, {"name": "m1"} | second]
    (tmp_path / "layout.json").write_text(json.dumps({"nodes": nodes}))
    done = run_plan(boxes(), *MODEL, "--from", "layout.json")
    assert done.returncode == 2 and complaint in done.stderr


def test_simulate_reads_groups_and_models_drafts(millrace, plan, boxes, tmp_path):
    def simulate(*flags):
        command = [
            millrace,
            "simulate",
            tmp_path / "cluster.toml",
            *MODEL[:4],
            "--plan",
            tmp_path / "plan.json",
        ]
        command += ["--requests", "20", "--concurrency", "4", "--json", *flags]
        return json.loads(subprocess.check_output(command))["single_stream_tokens_per_s"]

    grouped = plan(boxes(), *MODEL, "--tensor-parallel", 2, "-o", "plan.json")
    assert simulate() == pytest.approx(one_stream(grouped), rel=0.05)

    pipeline = [boxes("10ms", memory="6GB"), *MODEL, "-o", "plan.json"]
    plan(*pipeline)
    plain, wrong, good = (
        simulate(*flags) for flags in ([], ["--draft-acceptance=0"], ["--draft-acceptance=0.8"])
    )
    assert wrong == pytest.approx(plain, rel=0.05) and good > 1.8 * plain
    assert simulate("--draft-acceptance=0.8", "--draft-time=100ms") < 0.8 * good
    assert one_stream(plan(*pipeline, "--draft-acceptance=0.8")) == pytest.approx(good, rel=0.1)
