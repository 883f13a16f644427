"""No work is lost or done twice, whatever happens to a task's stage or manager."""

import contextlib
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from millrace import harvest

from benchmarks.harvest.host import BUILT_EXAMPLES, PROGRAM, Host, until
from tests.harvest.toys import printed, processes, state_of, toy


def steps_of(host, number):
    return [int(step[0]) for step in printed(host, number, "step")]


def await_more(host, number, count=3):
    wanted = len(steps_of(host, number)) + count
    until(lambda: len(steps_of(host, number)) >= wanted, "more steps", 30)


def keeper_of(process):
    return int(Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()[1])


@pytest.mark.parametrize("mode", ["iterative", "imperative"])
def test_one_process_does_each_step_once_through_every_fault(host, pipeline, mode):
    stage = pipeline()
    number = host.submit(*toy("Sleeper", 0.02), mode=mode)
    for fault in ["suspend", "trainer", "manager", "suspend", "both", "trainer"]:
        await_more(host, number)
        if fault == "suspend":
            with harvest.suspend():
                until(lambda: state_of(processes(host, number)[0]) == "T", "the freeze")
        if fault in ("manager", "both"):
            host.manager.kill()
            host.manager.wait()
        if fault in ("trainer", "both"):
            stage.stop()
        if fault in ("manager", "both"):
            host.start_manager("--budget=100%")
        if fault in ("trainer", "both"):
            stage = pipeline()
    await_more(host, number)
    done = steps_of(host, number)
    assert done == list(range(1, len(done) + 1)) and host.task(number)["runs"] == 1


@pytest.mark.parametrize("name", ["FailingSaver", "HangingSaver"])
def test_a_bad_save_loses_nothing_and_does_not_hold_the_trainer(host, pipeline, name):
    pipeline()
    number = host.submit(*toy(name))
    await_more(host, number)
    with harvest.suspend(timeout_s=3):  # It raises if that passes.
        assert state_of(processes(host, number)[0]) == "T"
    await_more(host, number)
    assert steps_of(host, number).count(1) == 1
    assert ("could not save" in host.output("logs", number)) == (name == "FailingSaver")


@pytest.mark.parametrize("task", [toy("Sleeper"), [BUILT_EXAMPLES / "pagerank", "random:1000", 10**8]])
def test_a_cancelled_task_does_not_succeed(host, pipeline, task):
    pipeline()
    number = host.submit("sh", "-c", shlex.join(map(str, task)) + " && echo published; echo over")
    host.await_task(number, lambda task: task["steps"] > 2)
    host.output("cancel", number)
    assert host.output("logs", number).split()[-1] == "over" and "published" not in host.output(
        "logs", number
    )


def test_only_a_task_that_can_resume_or_may_retry_is_started_again(host, pipeline):
    pipeline(0), pipeline(1)
    saver, plain, retried = (
        host.submit(*toy(name), retries=count)
        for name, count in [("Saver", 0), ("Sleeper", 0), ("Sleeper", 1)]
    )
    for number in (saver, plain, retried):
        await_more(host, number)
        os.kill(keeper_of(processes(host, number)[0]), signal.SIGTERM)
    ended = host.await_end(plain)
    assert ended["result"] == "ended" and f"{ended['steps']} steps were lost" in ended["reason"]
    for number, starts in [(saver, 1), (retried, 2)]:
        until(lambda number=number: len(processes(host, number)) == 2, "a second process")
        await_more(host, number)
        assert steps_of(host, number).count(1) == starts
    assert ended["lost_s"] == ended["worked_s"] > 0


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(["task", "keeper", "manager"])), ids="-".join)
def test_a_task_saves_whichever_process_of_its_job_is_signalled_first(host, pipeline, order, wrapped):
    pipeline()
    command = toy("SlowSaver")
    number = host.submit(*(["sh", "-c", shlex.join(command) + " && echo published"] if wrapped else command))
    await_more(host, number)
    task = processes(host, number)[:1]
    task += [keeper_of(task[0])] if wrapped else []
    job = {"task": task, "keeper": [keeper_of(task[-1])], "manager": [host.manager.pid]}
    for name in order:
        for process in job[name]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGCONT)
                os.kill(process, signal.SIGTERM)
        time.sleep(0.03)
    host.manager.wait()
    host.start_manager("--budget=100%")
    until(lambda: len(processes(host, number)) == 2, "a second process")
    await_more(host, number)
    done = steps_of(host, number)
    assert done == list(range(1, len(done) + 1))


def test_a_tasks_forked_helper_still_dies_of_sigterm(host, pipeline):
    pipeline()
    assert host.await_end(host.submit(*toy("HelperEnder", 0.005, 1)))["result"] == "finished"


def test_a_killed_task_resumes_from_its_save_until_that_proves_fruitless(host, pipeline):
    pipeline()
    number = host.submit(*toy("Saver"))
    await_more(host, number)
    with harvest.suspend():
        saved = steps_of(host, number)[-1]
    for run in range(4):
        until(lambda run=run: len(processes(host, number)) > run, "the next process")
        await_more(host, number)
        os.kill(processes(host, number)[-1], signal.SIGKILL)
    assert "signal 9" in host.await_end(number)["reason"]
    assert steps_of(host, number).count(1) == 1 and steps_of(host, number).count(saved + 1) == 4


def test_a_command_that_completes_while_it_is_ended_is_not_run_again(host, pipeline):
    pipeline()
    number = host.submit(
        "sh", "-c", 'trap "" TERM; echo pid $$; sleep 1; echo row', mode="imperative", retries=5
    )
    os.kill(keeper_of(until(lambda: processes(host, number), "the command")[0]), signal.SIGTERM)
    assert "may have finished" in host.await_end(number)["reason"]
    assert host.output("logs", number).count("row") == 1


def test_a_parked_task_is_cancelled_without_a_manager(host, pipeline):
    pipeline()
    number = host.submit(*toy("Sleeper"))
    await_more(host, number)
    host.manager.terminate()
    host.manager.wait()
    assert host.task(number)["state"] == "parked"
    host.output("cancel", number)
    until(lambda: state_of(processes(host, number)[0]) is None, "the process to end")


def test_start_up_is_not_confined_to_bubbles(host):
    with harvest.Stage(device="emulated:0"):
        number = host.submit(*toy("Importer"))
        until(lambda: printed(host, number, "imported"), "the imports, with no bubble at all", 40)


def test_steps_longer_than_a_cpu_stages_bubbles_make_progress(host, pipeline):
    pipeline(device="cpu")
    host.await_task(host.submit(*toy("Sleeper", 0.15)), lambda task: task["steps"] >= 12)


@pytest.mark.parametrize("device", ["cpu", "emulated:0"])
def test_a_wait_that_outlasts_its_forecast_is_used(host, device):
    with harvest.Stage(device=device) as stage:
        number = host.submit(*toy("Sleeper", 0.01))
        for _ in range(30):
            with stage.bubble("wait"):
                time.sleep(0.06)
        with stage.bubble("wait"):
            await_more(host, number, 100)


def test_a_command_that_sleeps_is_credited_with_nothing(host, pipeline):
    stage = pipeline(device="cpu")
    host.await_task(host.submit("sleep", 1000, mode="imperative"), lambda task: task["state"] == "running")
    stage.await_steps(20)
    assert host.json("report")["stages"][0]["filled_share"] < 0.05


STAGE = """
import time
from millrace import harvest
with harvest.Stage() as stage:
    for _ in range(2000):
        with stage.bubble("wait"):
            time.sleep(0.06)
"""


def test_two_hosts_share_one_queue(tmp_path):
    if subprocess.run(["unshare", "--uts", "--net", "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make namespaces")
    with Host(manager=False, MILLRACE_HARVEST_QUEUE=str(tmp_path)) as desk:
        for name in ("north", "south"):
            enter = (
                f"import os, socket, sys; socket.sethostname({name!r}); os.execv(sys.argv[1], sys.argv[1:])"
            )
            for command in ([PROGRAM, "start", "--tasks-per-stage=1"], [sys.executable, "-c", STAGE]):
                desk.spawn("unshare", "--uts", "--net", sys.executable, "-c", enter, *command)
        first, second, third = (desk.submit(*toy("Sleeper")) for _ in range(3))
        places = {
            desk.await_task(number, lambda task: task["steps"] > 2)["stage"] for number in (first, second)
        }
        assert {place.split()[-1] for place in places} == {"north", "south"}
        assert desk.task(third)["runs"] == 0
        desk.output("cancel", first)
        assert desk.task(first)["result"] == "cancelled"
        await_more(desk, third)
        assert len(desk.json("report")["stages"]) == 2 and len(processes(desk, third)) == 1
        for number in (second, third):
            desk.output("cancel", number)
