"""Trains a small GPT with PyTorch and then DeepSpeed, while the six example tasks fill its bubbles."""

import subprocess
import sys
import time
from pathlib import Path

from PIL import Image

from benchmarks.harvest.host import BUILD, BUILT_EXAMPLES, EXAMPLES, Host

# Large enough that a step of VGG19 fits in a bubble on one core.
MODEL = ["--width=384", "--context=256", "--micro-batch=8", "--steps=1000"]
LIMIT_S = 900


def submit_networks(host: Host) -> None:
    for network in ("resnet18", "resnet50", "vgg19"):
        small = ["--steps=4", "--batch-size=4", "--image-size=32"]
        host.submit(sys.executable, EXAMPLES / "train_classifier.py", network, *small, name=network)


def submit_programs(host: Host) -> None:
    photos = host.home / "photos"
    photos.mkdir()
    for number in range(20):
        Image.effect_mandelbrot((1280, 960), (-2 + number / 20, -1, 1, 1), 20).save(photos / f"{number}.jpg")
    host.submit(BUILT_EXAMPLES / "pagerank", "random:100000", 500)
    host.submit(BUILT_EXAMPLES / "graph_sgd", "random:20000", 100)
    host.submit(BUILT_EXAMPLES / "resize_images", photos, host.home / "thumbnails", 320)


def train_until_tasks_end(host: Host, script: Path) -> None:
    print(f"\nTraining with {script.name}", flush=True)
    log = host.home / f"{script.stem}.log"
    with log.open("w") as output:
        training = host.torchrun(2, script, *MODEL, stdout=output, stderr=subprocess.STDOUT)
    shown = {task["id"]: task["state"] for task in host.json("list")["tasks"]}
    end_s = time.monotonic() + LIMIT_S
    while set(shown.values()) != {"stopped"}:
        if training.poll() is not None or time.monotonic() > end_s:
            sys.exit(
                f"error: the side tasks did not finish\n{log.read_text()[-2000:]}\n{host.output('list')}"
            )
        time.sleep(1)
        for task in host.json("list")["tasks"]:
            if task["state"] == "stopped" != shown[task["id"]]:
                result = host.output("logs", task["id"]).partition("\n")[0]
                print(f"  {task['name']}: {task['reason']} after {task['steps']} steps; {result}", flush=True)
            shown[task["id"]] = task["state"]
    training.terminate()
    training.wait()
    print(
        "  the trainer reached",
        [line for line in log.read_text().splitlines() if line.startswith("step ")][-1],
    )


def main() -> int:
    page = BUILD / "harvest-report.html"
    with Host() as host:
        submit_networks(host)
        train_until_tasks_end(host, EXAMPLES / "train_pipelining.py")
        submit_programs(host)
        train_until_tasks_end(host, EXAMPLES / "train_deepspeed.py")
        print(f"\n{host.output('report', '--html', page)}\nThe same, with a timeline: {page}")
        return 0 if all(task["result"] == "finished" for task in host.json("list")["tasks"]) else 1


if __name__ == "__main__":
    sys.exit(main())
