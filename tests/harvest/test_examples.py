"""The six example tasks: right answers, and the same answers when harvested and evicted as when alone."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
from millrace import harvest
from PIL import Image

from benchmarks.harvest.host import BUILT_EXAMPLES, EXAMPLES


def alone(host, *command):
    return subprocess.check_output(list(map(str, command)), env=host.environment, text=True)


def harvested(host, *command):
    """The task's output after it has been ended part of the way through, and has resumed from its save."""
    with harvest.Stage(device="emulated:0", latency_budget_s=60) as stage:
        number = host.submit(*command)
        with stage.bubble("idle", float("inf")):
            for _ in range(200_000):
                if any(task.steps > 0 for task in stage.activity().tasks):
                    break
                time.sleep(0.001)
        with harvest.suspend(120):
            keeper = Path(f"/proc/{host.manager.pid}/task/{host.manager.pid}/children").read_text()
            os.kill(int(keeper), signal.SIGTERM)
            host.await_task(number, lambda task: task["state"] == "submitted")
        with stage.bubble("idle", float("inf")):
            task = host.await_end(number, 300)
    assert (task["result"], task["runs"]) == ("finished", 2)
    return host.output("logs", number)


def test_pagerank_matches_the_linear_system(host, tmp_path):
    edges = numpy.random.default_rng(1).integers(0, [50, 60], (400, 2))
    rows = "".join(f"{source}\t{target}\r\n" for source, target in edges)
    (tmp_path / "edges.txt").write_text(f"\ufeff# From To\r\n\r\n{rows}", encoding="utf-8")
    nodes = edges.max() + 1
    links = numpy.zeros((nodes, nodes))
    numpy.add.at(links, tuple(edges.T), 1)
    links[links.sum(1) == 0] = 1
    ranks = numpy.linalg.solve(
        numpy.eye(nodes) - 0.85 * (links.T / links.sum(1)), numpy.full(nodes, 0.15 / nodes)
    )
    lines = [
        line.split()
        for line in alone(host, BUILT_EXAMPLES / "pagerank", tmp_path / "edges.txt", 200).splitlines()
    ]
    assert [int(line[1]) for line in lines] == list(numpy.argsort(-ranks)[:5])
    assert [float(line[3]) for line in lines] == pytest.approx(sorted(ranks)[::-1][:5], rel=1e-9)

    command = BUILT_EXAMPLES / "pagerank", "random:60000", 600
    assert harvested(host, *command) == alone(host, *command)


def test_a_bad_edge_is_named_by_its_line(tmp_path):
    (tmp_path / "edges.txt").write_text('"1","2"\r#REF!,3\r')
    result = subprocess.run(
        [BUILT_EXAMPLES / "pagerank", tmp_path / "edges.txt", "1"], capture_output=True, text=True
    )
    assert result.returncode == 2 and "edges.txt:2: '#REF!'" in result.stderr


def test_graph_sgd_learns(host):
    command = BUILT_EXAMPLES / "graph_sgd", "random:5000", 300
    output = alone(host, *command)
    assert float(output.split()[-1]) < 0.6 * float(output.split()[3])
    assert harvested(host, *command) == output


def test_images_are_resized_and_marked(host, tmp_path):
    y, x = numpy.mgrid[:960, :1280]
    picture = Image.fromarray(numpy.stack([x // 10, y // 8, (x + y) // 20], -1).astype(numpy.uint8))
    (tmp_path / "in").mkdir()
    picture.save(tmp_path / "in" / "0.JPG", quality=95)
    for copy in range(1, 100):
        (tmp_path / "in" / f"{copy}.jpg").symlink_to("0.JPG")
    program = BUILT_EXAMPLES / "resize_images"
    alone(host, program, tmp_path / "in", tmp_path / "alone", 320)
    off = numpy.asarray(Image.open(tmp_path / "alone" / "0.JPG"), float) - numpy.asarray(picture.reduce(4))
    assert abs(off[:170]).max() < 6 and abs(off[:, :250]).max() < 6
    assert off[182:228, 262:268].min() > 50  # The left leg of the M.
    assert harvested(host, program, tmp_path / "in", tmp_path / "harvested", 320) == "resized 100 images\n"
    for path in (tmp_path / "alone").iterdir():
        assert (tmp_path / "harvested" / path.name).read_bytes() == path.read_bytes()

    (tmp_path / "in" / "0.JPG").write_bytes((tmp_path / "in" / "0.JPG").read_bytes()[:5000])
    result = subprocess.run(
        [program, tmp_path / "in", tmp_path / "out", "320"], capture_output=True, text=True
    )
    assert result.returncode == 2 and "0.JPG: Premature end" in result.stderr


def test_resnet18_trains_to_the_same_loss(host):
    command = (
        sys.executable,
        EXAMPLES / "train_classifier.py",
        "resnet18",
        "--steps=12",
        "--batch-size=4",
        "--image-size=32",
    )
    output = alone(host, *command)
    assert float(output.split()[4]) < 0.7 * float(output.split()[2])
    assert harvested(host, *command) == output


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("vgg19", 143_667_240)]
)
def test_networks_have_their_published_sizes_and_learn(name, published, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import networks
    import torch
    from train_classifier import Classifier

    with torch.device("meta"):
        assert sum(weights.numel() for weights in networks.build(name, 1000, 224).parameters()) == published
    task = Classifier(name, steps=1, batch_size=8, image_size=32)
    harvest.run(task)
    before = task.losses.pop()
    task.step()  # The same batch again.
    assert task.losses[0] < before
