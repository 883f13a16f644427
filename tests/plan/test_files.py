"""Files as people save them, and files that are wrong."""

import json
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOML = """[network]
bandwidth = "1Gbit/s"
latency = "1ms"

[[machines]]
name = "gpu"
device = "T4"
count = 2
"""
INI = """[NodeNames]
total_compute_nodes=2
[SourceNode]
connected_nodes=[0]
[SinkNode]
connected_nodes=[1]
[ComputeNode-0]
type=T4
connected_nodes=['source', 1]
[ComputeNode-1]
type=T4
connected_nodes=[0, 'sink']
""" + "".join(
    f"[Link-{ends}]\nbandwidth=12.5 * mbps\nlatency=1 * MilliSec\n" for ends in ("source-0", "0-1", "1-sink")
)
LAYOUT = """[Settings]
offset=2
[Solution]
compute_node_2=[0, 1, 2, 3, 4, 5]
compute_node_3=[6, 7, 8, 9, 10, 11]
"""
FILES = {
    "cluster.toml": TOML,
    "cluster.ini": INI,
    "layout.ini": LAYOUT,
    "layout.json": json.dumps(
        {"nodes": [{"name": "gpu-0", "layers": [0, 6]}, {"name": "gpu-1", "layers": [6, 12]}]}
    ),
    "capacities.csv": "machine,layers,tokens_per_s\nT4,6,300.5\nT4,12,100\n",
    "profiles/t4/decode_bs2time.csv": "0,0\n2,1.5\n64,3\n",
    "profiles/t4/prompt_bs2time.csv": "0,0\n250,4\n2000,30.5\n",
    "profiles/t4/limits.csv": "layers,kv_blocks,prompt_max_requests,decode_max_tokens\n"
    + "".join(f"{k},{9000 // k},1,64\n" for k in range(1, 7)),
}
FLOW = ("--model", "gpt2", "--objective", "flow", "--profiles", "profiles")
COMMANDS = {
    "toml": ("cluster.toml", *FLOW, "--from", "layout.json", "--capacities", "capacities.csv"),
    "ini": ("cluster.ini", *FLOW, "--from", "layout.ini"),
}
SAVED_AS = {
    "bom": lambda name, text: text.encode("utf-8-sig"),
    "utf16": lambda name, text: text.encode("utf-16"),
    "crlf": lambda name, text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda name, text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "capitals": lambda name, text: (
        text if name.endswith("json") else re.sub(r"(?m)^\[*\w+", lambda m: m[0].upper(), text)
    ).encode(),
    "semicolons": lambda name, text: (
        text.replace(",", ";").replace(".", ",") if name.endswith("csv") else text
    ).encode(),
    "title row": lambda name, text: (f"Measured in May\n{text}" if name.endswith("csv") else text).encode(),
}


def write_files(folder, save=lambda name, text: text.encode()):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(save(name, text))


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_read_the_same_however_they_are_saved(plan, tmp_path, way):
    write_files(tmp_path)
    clean = [plan(*command) for command in COMMANDS.values()]
    assert clean[0]["flow_tokens_per_s"] == 300.5
    write_files(tmp_path, SAVED_AS[way])
    assert [plan(*command) for command in COMMANDS.values()] == clean


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cluster.toml", '"1Gbit/s"', "1000", 'cluster.toml:2: bandwidth: "1000" needs a unit'),
        ("cluster.toml", '"1ms"', "1ms", "cluster.toml:3: not valid TOML at `latency = 1ms`"),
        ("cluster.toml", "count", "cuont", 'cluster.toml:8: unknown key "cuont"; did you mean "count"?'),
        (
            "cluster.toml",
            "2\n",
            '2\n[[machines]]\ndevice = "L4"\nname = "gpu-1"',
            'cluster.toml:9: duplicate name "gpu-1"',
        ),
        (
            "cluster.toml",
            "1Gbit/s",
            "none",
            'disconnected: no links lead from the coordinator to machine "gpu-0"',
        ),
        (
            "cluster.toml",
            "2\n",
            '2\n[[links]]\nfrom = "gpu-0"\nto = "gpu1"',
            'cluster.toml:9: unknown machine, group or region "gpu1"',
        ),
        ("cluster.toml", "= 2", "= 1000000000", "cluster.toml:8: count"),
        ("cluster.toml", '"1ms"', "été", "cluster.toml:3: not valid TOML at `latency = été`"),
        ("cluster.toml", "[network]", "[#]", "cluster.toml:1: not valid TOML"),
        ("cluster.toml", "[network]", "[" + "a." * 5000 + "a]", "keys nest more than"),
        ("cluster.toml", "[network]", "version = 2\n[network]", "reads version 1"),
        (
            "cluster.ini",
            "12.5 * mbps",
            "open('made', 'w')",
            "cluster.ini:14: \"open('made', 'w')\" is not a number",
        ),
        ("cluster.ini", "1 * MilliSec", "1 * mbps", "cluster.ini:15"),
        ("cluster.ini", "nodes=2", "nodes=2001", "cluster.ini:2: 2001 machines; the limit is 1 to 2000"),
        (
            "cluster.ini",
            "[Link-0-1]",
            "[Link-0-2]",
            "cluster.ini:9: connected_nodes needs a section [Link-0-1]",
        ),
        ("cluster.ini", "type=", "typo=", 'cluster.ini:8: unknown key "typo"'),
        ("layout.ini", "[6, 7, ", "[", "layout.ini: the layout has a hole: no machine holds layers 6 to 7"),
        ("layout.ini", "2, 3", "3", "layout.ini:4: layers must be consecutive, but 3 follows 1"),
        ("layout.ini", "[6, ", "[5, 6, ", "cannot hold layers [5, 12]: its max layers is 6"),
        ("layout.json", "gpu-1", "gpu-9", 'layout.json: nodes[1]: unknown machine "gpu-9"'),
        ("layout.json", "12]", "13]", "go past the model's 12"),
        ("capacities.csv", "300.5", "fast", "capacities.csv:2"),
        ("profiles/t4/decode_bs2time.csv", "64,3", "64,-3", "decode_bs2time.csv:3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_refused_with_the_place_and_the_cause(run_plan, tmp_path, name, old, new, message):
    write_files(tmp_path)
    (tmp_path / name).write_text(FILES[name].replace(old, new, 1))
    done = run_plan(*COMMANDS["ini" if name.endswith("ini") else "toml"], "-o", "out.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert not (tmp_path / "out.json").exists()
    assert not (tmp_path / "made").exists()


def test_an_unknown_device_gets_a_suggestion_and_can_be_added(run_plan, plan, tmp_path):
    (tmp_path / "cluster.toml").write_text(TOML.replace("T4", "RTX 40900"))
    done = run_plan("cluster.toml", "--model", "gpt2")
    assert done.returncode == 2
    assert 'cluster.toml:7: device: unknown device "RTX 40900"; did you mean "RTX 4090"?' in done.stderr
    with (tmp_path / "cluster.toml").open("a") as file:
        file.write(
            '[[devices]]\nname = "RTX 40900"\nmemory = "8GB"\nmemory_bandwidth = "100GB/s"\ntflops = 10\n'
        )
    found = plan("cluster.toml", "--model", "gpt2", "--objective", "latency")
    assert sorted(bool(node["layers"]) for node in found["nodes"]) == [False, True]


def test_a_model_that_does_not_fit_says_by_how_much(run_plan, tmp_path):
    write_files(tmp_path)
    done = run_plan("cluster.toml", "--model", "llama2-70b")
    assert done.returncode == 1
    assert re.search(r"does not fit: short by 11\d GB", done.stderr)


def test_a_thousand_machines_are_planned(plan, tmp_path):
    (tmp_path / "cluster.toml").write_text(TOML.replace("= 2", "= 1000"))
    found = plan("cluster.toml", "--model", "llama2-70b", "--time-limit", "1s")
    assert len(found["nodes"]) == 1000
    assert found["predicted"]["decode_tokens_per_s"] > 0


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples" / "clusters").glob("*.toml")), ids=lambda path: path.name
)
def test_each_example_runs_as_its_comment_says(plan, example):
    _, *options = shlex.split(re.search(r"millrace plan (.*)", example.read_text())[1])
    found = plan(example, *options, "--time-limit", "2s")
    assert all(node["layers"] for node in found["nodes"])
    assert ("price_per_million_tokens" in found["predicted"]) == ("price" in example.read_text())
