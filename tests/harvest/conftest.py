import sys
import threading
import time

import pytest

from benchmarks.harvest.host import BUILD, Host, until

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]
sys.path.insert(0, str(BUILD / "python"))


@pytest.fixture
def host(monkeypatch):
    """A manager that this process's own stages attach to. Its budget is wide, as tests may be starved."""
    with Host("--budget=100%", "--save-time=60s") as made:
        monkeypatch.setenv("MILLRACE_HOME", str(made.home))
        yield made
        print((made.home / "manager.log").read_text())


class Pipeline(threading.Thread):
    """One stage that sleeps through its work and its bubbles, and remembers when the bubbles were."""

    def __init__(self, index=0, bubble_s=0.06, compute_s=0.02, **options):
        from millrace import harvest

        super().__init__()
        self.stage = harvest.Stage(index, **({"device": f"emulated:{index}"} | options))
        self.bubble_s, self.compute_s = bubble_s, compute_s
        self.bubbles = []
        self.stopping = False

    def run(self):
        while not self.stopping:
            start_s = time.monotonic()
            with self.stage.bubble("await-gradient#1"):
                time.sleep(self.bubble_s)
            self.bubbles.append((start_s, time.monotonic()))
            time.sleep(self.compute_s)
            self.stage.end_step()
        self.stage.close()

    def await_steps(self, count):
        wanted = len(self.bubbles) + count
        until(lambda: len(self.bubbles) >= wanted, "the pipeline")

    def stop(self):
        self.stopping = True
        self.join()


@pytest.fixture
def pipeline(host):
    """Starts a Pipeline, and waits for the manager to see its bubbles."""
    started = []

    def start(*arguments, **options):
        started.append(made := Pipeline(*arguments, **options))
        made.start()
        until(lambda: made.stage.activity().connected and len(made.bubbles) > 1, "the stage to attach")
        return made

    yield start
    for made in started:
        made.stop()
