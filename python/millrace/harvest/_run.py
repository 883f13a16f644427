"""`millrace harvest run`: a training command whose pipelines offer their bubbles, with no edit."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

LOOK_AGAIN_S = 30


def ask(program: str, command: str) -> Any:
    return json.loads(subprocess.check_output([program, command, "--json"]))


def main(program: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="millrace harvest run", description=__doc__)
    parser.add_argument("--budget", default="1%", help="for the manager, if one must be started")
    parser.add_argument("command", nargs="+", help="after --, as in: -- torchrun train.py")
    options = parser.parse_args(arguments)
    startup = Path(__file__).absolute().with_name("_startup")
    paths = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))

    def start_manager() -> subprocess.Popen[bytes]:
        """It leaves at once if this host has one already."""
        return subprocess.Popen(
            [program, "start", "--if-absent", "--budget", options.budget], start_new_session=True
        )

    manager = start_manager()
    began_s = time.monotonic()
    try:
        job = subprocess.Popen(options.command, env=os.environ | {"PYTHONPATH": paths})
        # A terminal sends its interrupt to the job too.
        signal.signal(signal.SIGINT, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda received, _: job.send_signal(received))
        while job.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(LOOK_AGAIN_S)
            # The one that was there may have been another job's, and have ended with it.
            if job.returncode is None and manager.poll() == 0:
                manager = start_manager()
        status = job.returncode
        if not any(
            stage["start_s"] >= began_s and stage["bubble_s"] > 0
            for stage in ask(program, "report")["stages"]
        ):
            print(
                "millrace: this job offered no bubbles. It took no step of a PyTorch pipeline schedule, a "
                "DeepSpeed PipelineEngine or a Megatron-Core pipeline in a Python that reads PYTHONPATH; "
                "mark other trainers' waits with harvest.Stage.",
                file=sys.stderr,
            )
        return status if status >= 0 else 128 - status
    except OSError as error:
        parser.error(f"cannot run '{options.command[0]}': {error.strerror}")
    finally:
        manager.terminate()
        manager.wait()
