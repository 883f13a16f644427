"""Runs a trainer that knows nothing of Millrace on two CPU ranks, alone and under `millrace harvest run`."""

import sys

from benchmarks.harvest.host import BUILT_EXAMPLES, PROGRAM, Host, check_targets, last_json


def compare_losses(module: str) -> int:
    """The module's last rank prints its losses as JSON. Returns an exit status."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", module]
    with Host(manager=False) as host:
        number = host.submit(BUILT_EXAMPLES / "pagerank", "random:1000", 10**8)
        alone = last_json(host.spawn(*command))["losses"]
        harvested = last_json(host.spawn(PROGRAM, "run", "--", *command))["losses"]
        print(host.output("report"))
        steps = host.task(number)["steps"]
    return check_targets(
        {
            f"The {len(alone)} losses fall, and are identical": alone == harvested and alone[-1] < alone[0],
            f"The side task took steps: {steps}": steps > 0,
        }
    )
