"""No work is lost or done twice, whatever happens to a task's stage or manager."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from millrace import harvest

from benchmarks.harvest.host import BUILT_EXAMPLES, PROGRAM, ROOT, Host, until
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
    with harvest.suspend(timeout_s=3):  # It warns if that passes.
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


def test_the_released_queue_opens_with_its_tasks():
    released = ROOT.parent / "shared" / "released" / "queue.sqlite"
    if not released.exists():
        pytest.skip(f"{released} is absent")
    with Host(manager=False) as host:
        folder = host.home / "state" / "harvest" / socket.gethostname()
        folder.mkdir(parents=True)
        shutil.copyfile(released, folder / "queue.sqlite")
        before = [(task["id"], task["command"], task["result"]) for task in host.json("list")["tasks"]]
        host.start_manager()
        assert before and before == [
            (task["id"], task["command"], task["result"]) for task in host.json("list")["tasks"]
        ]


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
