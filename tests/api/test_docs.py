"""The examples in docs/api.md and docs/operations.md, run against a real cluster."""

import os
import re
import subprocess
import sys

import pytest

from tests.api.scripted import ROOT
from tests.serving.cluster import MILLRACE, Cluster, import_model


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.serve(import_model("distilbert/distilgpt2", "q8_0"), "--workers", 1, "--threads", 1)
        made.wait_healthy()
        yield made


def test_the_python_examples(cluster):
    stream, parse = (
        code.replace("http://127.0.0.1:8080", cluster.url) for code in examples("api.md", "python")
    )
    subprocess.run([sys.executable, "-c", stream], check=True)
    assert re.search(r"wheels=[1-9]$", subprocess.check_output([sys.executable, "-c", parse], text=True))


def test_the_commands(cluster, tmp_path):
    (commands,) = examples("operations.md", "sh")
    variables = {"MILLRACE_URL": cluster.url, "PATH": f"{MILLRACE.parent}:{os.environ['PATH']}"}
    shown = subprocess.check_output(
        ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert "[0, 6)" in shown and "8 requests completed, 0 failed" in shown
    assert (tmp_path / "cluster.toml").stat().st_size > 0


def test_every_metric_is_documented(cluster):
    with cluster.open("/metrics") as response:
        served = re.findall(r"# TYPE millrace_(\w+)", response.read().decode())
    documented = (ROOT / "docs" / "operations.md").read_text()
    assert served and [name for name in served if f"`{name}`" not in documented] == []
