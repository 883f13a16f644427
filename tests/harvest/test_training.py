"""Real training under torchrun, on gloo."""

from pathlib import Path

import pytest

from benchmarks.harvest.host import BUILT_EXAMPLES, last_json, until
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
    everyone = [process for task in before for process in processes(host, task["id"])]
    assert len(everyone) >= 7
    until(lambda: set(map(state_of, everyone)) == {None}, "every task's processes to end")

    host.start_manager()
    steps = len(printed(host, saver, "step"))
    host.await_task(saver, lambda task: task["runs"] == 2 and task["steps"] > steps)
    until(lambda: len(processes(host, command)) == 2, "the command to start again")
    after = host.json("list")["tasks"]
    assert after[:4] == before[:4] and len(after) == 7
    assert host.task(queued)["state"] == "submitted"
    done = [step[0] for step in printed(host, saver, "step")]
    assert done == list(range(1, len(done) + 1))
    finish.touch()
    assert_same_losses(last_json(training))
