"""Real training under torchrun, on gloo."""

import sys
from pathlib import Path

import pytest

from benchmarks.harvest.host import BUILT_EXAMPLES, PROGRAM, Host, last_json, until
from tests.harvest.toys import printed, processes, state_of, toy

RANKS = Path(__file__).with_name("ranks.py")
SCHEDULES = ["1f1b", "gpipe", "interleaved", "looped-bfs", "zero-bubble", "zero-bubble-v", "dualpipe-v"]


def assert_same_losses(result):
    assert result["harvested"] == result["alone"]
    curves = [losses for losses in result["alone"] if losses[0] is not None]
    assert curves and all(losses[-1] < losses[0] for losses in curves)


@pytest.mark.parametrize(
    ("ranks", "trainers"),
    [(2, [*SCHEDULES, "deepspeed"]), (4, ["1f1b", "deepspeed"])],
    ids=["every-trainer", "two-stages-by-two-replicas"],
)
def test_losses_are_bit_identical_while_side_tasks_progress(host, ranks, trainers):
    tasks = [host.submit(BUILT_EXAMPLES / "pagerank", "random:1000", 10**8) for _ in range(ranks)]
    results = last_json(host.torchrun(ranks, RANKS, *trainers))
    assert list(results) == trainers
    for result in results.values():
        assert_same_losses(result)
    assert sum(host.task(number)["steps"] for number in tasks) >= len(trainers)
    stages = host.json("report")["stages"]
    assert [stage["index"] for stage in stages] == sorted([0, 1] * (ranks // 2))
    kinds = [{kind["kind"] for kind in stage["kinds"]} for stage in stages]
    for prefix in ("", f"trainer{len(trainers)}-"):
        assert f"{prefix}await-gradient" in kinds[0] and f"{prefix}await-activation" in kinds[-1]


@pytest.mark.parametrize("script", ["train_pipelining.py", "train_deepspeed.py"])
def test_run_needs_no_edit_and_starts_a_manager(script):
    with Host(manager=False) as host:
        number = host.submit(BUILT_EXAMPLES / "pagerank", "random:1000", 10**8)
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--rdzv-backend=c10d",
        ]
        command = [
            *launcher,
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            RANKS,
            "unedited",
            script,
        ]
        assert last_json(host.spawn(PROGRAM, "run", "--budget=100%", "--", *command)) == last_json(
            host.spawn(*command)
        )
        assert [stage["index"] for stage in host.json("report")["stages"]] == [0, 1]
        assert host.task(number)["steps"] > 0 and host.task(number)["state"] == "parked"


def test_run_passes_on_the_status_and_says_why_there_were_no_bubbles(host):
    done = host.run("run", "--", sys.executable, "-c", "raise SystemExit(7)")
    assert done.returncode == 7 and "offered no bubbles" in done.stderr
    assert host.json("list")["manager"]


def test_checkpoints_data_and_blocking_collectives_are_bubbles(host):
    last_json(host.torchrun(2, RANKS, "stalls", host.home))
    for stage in host.json("report")["stages"]:
        assert {"checkpoint", "await-data", "collective"} <= {kind["kind"] for kind in stage["kinds"]}


def test_training_outlasts_bad_tasks_and_a_killed_manager(host):
    finish = host.home / "finish"
    training = host.torchrun(2, RANKS, "endure", finish)
    crasher = host.submit(*toy("Crasher"))
    leaker = host.submit(*toy("Leaker"), memory="60MB")
    hanger = host.submit(*toy("Hanger"), step_limit="1s")
    forker = host.submit(*toy("Forker", 0.005, 30))
    assert "signal 11" in host.await_end(crasher, 300)["reason"]
    assert "over its limit of 60" in host.await_end(leaker)["reason"]
    assert "kept outstaying" in host.await_end(hanger)["reason"]
    assert host.await_end(forker)["result"] == "finished"

    saver = host.submit(*toy("Saver"))
    command = host.submit("sh", "-c", "sleep 300 & echo pid $!; wait", mode="imperative")
    queued = host.submit("true", memory="900TB")
    host.await_task(saver, lambda task: task["steps"] > 0)
    until(lambda: processes(host, command), "the command")
    before = host.json("list")["tasks"]
    host.manager.kill()
    ended, parked = (
        [process for task in part for process in processes(host, task["id"])]
        for part in (before[:4], before[4:])
    )
    assert len(ended) >= 5 and len(parked) == 2
    until(
        lambda: set(map(state_of, ended)) == {None} and set(map(state_of, parked)) == {"T"},
        "the tasks to be parked",
    )

    steps = len(printed(host, saver, "step"))
    host.start_manager()
    assert host.await_task(saver, lambda task: task["steps"] > steps + 2)["runs"] == 1
    assert processes(host, command) == parked[1:]
    after = host.json("list")["tasks"]
    assert after[:4] == before[:4] and len(after) == 7
    assert host.task(queued)["state"] == "submitted"
    done = [step[0] for step in printed(host, saver, "step")]
    assert done == list(range(1, len(done) + 1))
    finish.touch()
    assert_same_losses(last_json(training))
