"""A command through suspensions, trainer restarts and killed managers; and an unannounced wait."""

import sys
import time

from benchmarks.harvest.host import Host, check_targets

# It prints a chain of hashes, so one line that is lost or repeated changes the output.
COMMAND = """
import hashlib, sys, time
digest = b""
for line in range(int(sys.argv[1])):
    time.sleep(0.01)
    digest = hashlib.sha256(digest).digest()
    print(digest.hex())
"""
TRAINER = """
import sys, time
from millrace import harvest
with harvest.Stage(device=sys.argv[1]) as stage:
    for step in range(int(sys.argv[2])):
        time.sleep(0.02)
        with stage.bubble("await-gradient"):
            time.sleep(0.08)
        if step % 20 == 19:
            with harvest.suspend():
                print(flush=True)
                time.sleep(0.3)
    before = stage.activity().harvested_s
    with stage.bubble("await-gradient"):
        time.sleep(float(sys.argv[3]))
    print(stage.activity().harvested_s - before)
"""
STEPPER = """
import time
from millrace import harvest
class Task(harvest.IterativeTask):
    def step(self):
        time.sleep(0.01)
        return True
harvest.run(Task())
"""


def is_undisturbed(seconds: float) -> bool:
    command = [sys.executable, "-c", COMMAND, str(round(100 * seconds))]
    with Host() as host:
        alone = host.spawn(*command, stdout=(host.home / "alone").open("w"))
        number = host.submit(*command, mode="imperative")
        for run, suspensions in enumerate((4, 3, 3)):
            trainer = host.spawn(sys.executable, "-c", TRAINER, "cpu", 10**4, 0)
            assert trainer.stdout is not None
            for _ in range(suspensions):
                trainer.stdout.readline()
            if run < 2:
                time.sleep(1)
                host.manager.kill()
                host.start_manager()
                time.sleep(0.5)
                trainer.kill()
        was_under_way = host.task(number)["result"] is None
        task = host.await_end(number, 10 * seconds)
        alone.wait()
        return bool(
            was_under_way
            and task["runs"] == 1
            and host.output("logs", number) == (host.home / "alone").read_text()
        )


def share_of_long_wait(device: str) -> float:
    with Host() as host:
        host.submit(sys.executable, "-c", STEPPER)
        return (
            float(host.spawn(sys.executable, "-c", TRAINER, device, 39, 5).communicate()[0].split()[-1]) / 5
        )


def main() -> int:
    shares = {device: share_of_long_wait(device) for device in ("cpu", "emulated:0")}
    targets = {f"{share:.0%} of a 5 s wait is used on {name}": share >= 0.8 for name, share in shares.items()}
    return check_targets(
        targets | {"A 60 s command runs once, and prints the same bytes": is_undisturbed(60)}
    )


if __name__ == "__main__":
    sys.exit(main())
