import os
import re
import signal
import subprocess

import pytest
from millrace import harvest

from benchmarks.harvest.host import until
from tests.harvest.toys import printed, processes, state_of, toy


def has_steps(count):
    return lambda task: task["steps"] >= count


def inside(bubbles, moment_s):
    return any(start_s <= moment_s <= end_s for start_s, end_s in bubbles)


def test_hooks_run_in_order_and_steps_start_in_bubbles(host, pipeline):
    stage = pipeline(compute_s=0.06)
    number = host.submit(*toy("Talker", 0.01, 20), name="talker")
    task = host.await_end(number)
    assert (task["name"], task["steps"], task["result"]) == ("talker", 20, "finished")
    words = " ".join(line.split()[0] for line in host.output("logs", number).splitlines())
    assert re.fullmatch(r"create init (start (step )+pause ){2,}stop result", words)
    stage.await_steps(1)
    # On a loaded machine a step may be descheduled between being let in and reading the clock.
    assert sum(inside(stage.bubbles, start_s) for _, start_s, _ in printed(host, number, "step")) >= 18
    assert task["step_s"] >= 0.01


def test_a_task_runs_straight_through_without_a_manager(host):
    output = subprocess.check_output(toy("Talker", 0, 2), env=host.environment, text=True)
    words = [line.split()[0] for line in output.splitlines()]
    assert words == ["create", "init", "start", "step", "step", "pause", "stop", "result"]


def test_a_short_task_fills_the_tail_that_a_long_one_of_higher_priority_leaves(host, pipeline):
    pipeline(bubble_s=0.15)
    long = host.submit(*toy("Sleeper", 0.09), priority=5)
    host.await_task(long, has_steps(2))
    short = host.submit(*toy("Sleeper", 0.005))
    before = host.await_task(short, has_steps(3))["steps"], host.task(long)["steps"]
    host.await_task(short, has_steps(before[0] + 20))
    assert host.task(long)["steps"] > before[1]
    spans = sorted(step[1:] for task in (long, short) for step in printed(host, task, "step"))
    assert all(earlier[1] <= later[0] for earlier, later in zip(spans, spans[1:], strict=False))


def test_overruns_stop_within_five_steps_of_bubbles_halving(host, pipeline):
    stage = pipeline(bubble_s=0.3, compute_s=0.1)
    number = host.submit(*toy("Sleeper", 0.09))
    host.await_task(number, has_steps(6))
    stage.bubble_s = 0.15
    halved = len(stage.bubbles) + 1
    stage.await_steps(10)
    starts = [start_s for _, start_s, _ in printed(host, number, "step")]
    counts = [sum(start_s <= one <= end_s for one in starts) for start_s, end_s in stage.bubbles[halved:]]
    # Only one step fits now, so a second is an overrun.
    assert max(counts[5:]) == 1, counts
    assert host.json("report")["stages"][0]["overruns"] >= 1


def test_an_unmodified_command_and_its_children_run_only_in_bubbles(host):
    script = "setsid sleep 300 & echo pid $!; sleep 300 & echo pid $!; echo pid $$; wait"
    with harvest.Stage(device="cpu") as stage:
        number = host.submit("sh", "-c", script, mode="imperative")
        for _ in range(2):
            with stage.bubble("idle", float("inf")):
                until(lambda: len(processes(host, number)) == 3, "the children")
                family = processes(host, number)
                until(lambda family=family: "T" not in map(state_of, family), "the thaw")
                assert host.task(number)["state"] == "running"
            until(lambda family=family: set(map(state_of, family)) == {"T"}, "the freeze")
            assert host.task(number)["state"] == "paused"
        assert {os.sched_getscheduler(process) for process in family} == {os.SCHED_IDLE}
        if os.path.exists("/proc/self/autogroup"):
            with open(f"/proc/{family[2]}/autogroup") as group:
                assert group.read().endswith("nice 19\n")
        host.output("cancel", number)
    assert host.task(number)["result"] == "cancelled"
    assert set(map(state_of, family)) == {None}


def test_slow_steps_are_confined_and_a_hung_one_is_killed_with_the_reason_kept(host, pipeline):
    stages = [pipeline(index, compute_s=0.08) for index in range(2)]
    straggler = host.submit(*toy("Straggler"), stage=0)
    stuck = host.submit(*toy("InitHanger"), stage=1, step_limit="500ms")
    raiser = host.submit(*toy("Raiser"), stage=1)

    assert "frozen between them" in host.await_task(straggler, has_steps(15))["reason"]
    # Its slow steps take 0.4 s alone, and longer for being frozen between bubbles.
    assert [end - start > 0.55 for _, start, end in printed(host, straggler, "step")[10:13]] == [True] * 3
    assert "its init kept outstaying" in host.await_end(stuck)["reason"]
    assert host.await_end(raiser)["reason"] == "exited with status 1"
    assert "ValueError: no such record" in host.output("logs", raiser)
    assert all(stage.is_alive() for stage in stages)


def test_the_step_limit_holds_for_a_task_that_is_already_confined(host, pipeline):
    pipeline(0, compute_s=0.08)
    number = host.submit(*toy("LateHanger"), step_limit="2s")
    assert "frozen between them" in host.await_task(number, has_steps(15))["reason"]
    ended = host.await_end(number)
    assert "its step kept outstaying" in ended["reason"]
    assert ended["steps"] == 16


def test_a_task_that_is_too_slow_for_its_stage_moves_to_one_with_longer_bubbles(host, pipeline):
    pipeline(0, bubble_s=0.05, memory_bytes=2 * 10**9)
    pipeline(1, bubble_s=0.3, memory_bytes=10**9)
    number = host.submit(*toy("Saver", 0.08))
    task = host.await_task(number, has_steps(5))
    assert "stage 1" in task["stage"]
    assert task["runs"] == 1


def test_the_governor_holds_back_a_task_that_spends_the_budget(host):
    with harvest.Stage(device="emulated:0", slowdown_budget=1e-5) as stage:
        number = host.submit(*toy("Sleeper", 0.03))

        def overrun_once():
            with stage.bubble("cut-short", seconds=10):
                before = host.task(number)
            return "slowdown budget" in before["reason"]

        until(overrun_once, "the governor")
        with stage.bubble("long", seconds=10):
            steps = until(lambda: (task := host.task(number))["state"] == "paused" and task, "the pause")[
                "steps"
            ]
            until(lambda: host.json("report")["stages"][0]["held_s"] > 0.5, "time to pass")
            assert host.task(number)["steps"] <= steps + 1


def test_priority_evicts_and_the_queue_says_why(host, pipeline):
    waiting = host.submit(*toy("Saver"), memory="3GB")
    assert host.task(waiting)["reason"] == "no stage is attached"
    pipeline(memory_bytes=4 * 10**9)
    host.await_task(waiting, has_steps(3))
    huge = host.submit(*toy("Sleeper"), memory="5GB", priority=9)
    assert "of memory free and the task needs 5" in host.task(huge)["reason"]
    urgent = host.submit(*toy("Sleeper"), memory="2GB", priority=1)
    host.await_task(urgent, has_steps(1))
    evicted = host.task(waiting)
    assert evicted["state"] == "parked" and "higher priority" in evicted["reason"]
    host.output("cancel", urgent)
    host.await_task(waiting, has_steps(evicted["steps"] + 3))
    done = [step[0] for step in printed(host, waiting, "step")]
    assert done == list(range(1, len(done) + 1))


def test_suspend_returns_with_the_tasks_frozen_even_if_the_manager_hangs(host, pipeline):
    pipeline()
    saver, forgetful = host.submit(*toy("Saver")), host.submit(*toy("Sleeper"))
    for number in (saver, forgetful):
        host.await_task(number, has_steps(3))
    host.manager.send_signal(signal.SIGSTOP)
    with harvest.suspend():
        assert [state_of(processes(host, number)[0]) for number in (saver, forgetful)] == ["T", "T"]
        host.manager.send_signal(signal.SIGCONT)
        steps = host.await_task(saver, lambda task: "it is suspended" in task["reason"])["steps"]
    host.await_task(saver, has_steps(steps + 1))
    assert [step[0] for step in printed(host, saver, "step")].count(1) == 1
    host.await_task(forgetful, has_steps(host.task(forgetful)["steps"] + 2))
    assert [step[0] for step in printed(host, forgetful, "step")].count(1) == 1
    assert "result" not in host.output("logs", saver)


@pytest.mark.parametrize("victims", ["keeper", "keeper and manager"])
def test_nothing_is_left_behind_when_a_keeper_is_killed(host, pipeline, victims):
    pipeline()
    number = host.submit(*toy("Forker"), retries=1)
    until(lambda: len(processes(host, number)) == 2, "the daemon")
    task, daemon = processes(host, number)
    until(lambda: state_of(daemon) == "T", "the daemon to be frozen between bubbles")
    with open(f"/proc/{task}/stat") as status:
        keeper = int(status.read().rsplit(")", 1)[1].split()[1])
    if "manager" in victims:
        host.manager.send_signal(signal.SIGSTOP)
    os.kill(keeper, signal.SIGKILL)
    if "manager" in victims:
        host.manager.kill()
        host.start_manager()
    until(lambda: (state_of(task), state_of(daemon)) == (None, None), "the processes to end")
    host.await_task(number, lambda again: again["runs"] == 2 and again["state"] != "submitted")


def test_a_task_outlives_its_stage(host, pipeline):
    first = pipeline(job="first")
    number = host.submit(*toy("Saver"))
    host.await_task(number, has_steps(3))
    first.stop()
    steps = host.await_task(number, lambda task: task["state"] == "parked")["steps"]
    pipeline(job="second", device="cpu")
    assert host.await_task(number, has_steps(steps + 1))["stage"] == "second stage 0 (cpu)"
    assert [step[0] for step in printed(host, number, "step")].count(1) == 1
