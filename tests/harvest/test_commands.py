import json
import os
import socket
import sqlite3
import stat
import subprocess
import sys
import warnings

import pytest
from millrace import harvest

from benchmarks.harvest.host import Host, until
from tests.harvest.toys import toy


def folder_of(host):
    return host.home / "state" / "harvest" / socket.gethostname()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "--", "no-such-program"], "cannot run 'no-such-program'"),
        (["submit", "--memory", "8", "--", "true"], "--memory"),
        (["submit", "--mode", "eager", "--", "true"], "--mode"),
        (["submit"], "COMMAND"),
        (["logs", "7"], "there is no task 7"),
        (["cancel", "7"], "there is no task 7"),
        (["start", "--budget", "0.01"], "not a percentage"),
        (["profile", "--device", "tpu", "--", "true"], "not cpu, cuda:N"),
        (["report", "--price", "-1"], "--price"),
    ],
)
def test_bad_usage_is_named(arguments, message):
    with Host(manager=False) as host:
        result = host.run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_queue_takes_tasks_without_a_manager_and_keeps_their_words(monkeypatch, tmp_path):
    words = ["two words", "", "[a,b]", "--json", "$HOME", "'", os.fsdecode(b"\xff")]
    monkeypatch.chdir(tmp_path)
    with Host(manager=False, SECRET="swordfish") as host:
        number = host.submit("sh", "-c", 'printf "%s|" "$SECRET" "$@" >out', "sh", *words, mode="Imperative")
        dropped = host.submit("true")
        assert "no manager is running" in host.task(number)["reason"]
        host.output("cancel", dropped)
        host.start_manager()
        monkeypatch.setenv("MILLRACE_HOME", str(host.home))
        with (
            harvest.Stage(device="emulated:0", latency_budget_s=1) as stage,
            stage.bubble("idle", float("inf")),
        ):
            assert host.await_end(number)["result"] == "finished"
        assert (host.task(dropped)["result"], host.task(dropped)["runs"]) == ("cancelled", 0)
        with sqlite3.connect(folder_of(host) / "queue.sqlite") as database:
            assert database.execute("SELECT sum(length(environment)) FROM tasks").fetchone() == (0,)
        database.close()
    assert os.fsdecode((tmp_path / "out").read_bytes()).split("|") == ["swordfish", *words, ""]


def test_one_manager_a_host_and_closed_to_other_users(host):
    second = host.run("start")
    assert second.returncode == 1 and "already running" in second.stderr
    assert stat.S_IMODE(folder_of(host).stat().st_mode) == 0o700
    if os.geteuid() != 0:
        return
    # With the folder opened up by mistake, the manager still hangs up on another user.
    folder_of(host).chmod(0o755)
    (folder_of(host) / "manager.sock").chmod(0o777)
    ask = (
        "import os, socket, sys; os.setuid(int(sys.argv[1]));"
        "s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET);"
        "s.connect('manager.sock'); print('connected'); s.send(b's'); print(s.recv(1))"
    )
    for user, answered in ((0, True), (65534, False)):
        command = [sys.executable, "-S", "-c", ask, str(user)]
        output = subprocess.run(
            command, cwd=folder_of(host), capture_output=True, text=True, timeout=60
        ).stdout
        assert "connected" in output and ("b'd'" in output) == answered


def test_a_damaged_or_newer_queue_is_reported_and_left_alone():
    with Host(manager=False) as host:
        host.submit("true")
        path = folder_of(host) / "queue.sqlite"
        database = sqlite3.connect(path)
        database.execute("PRAGMA user_version = 99")
        database.close()
        assert "has format 99" in host.run("list").stderr
        path.write_text("not a database" * 100)
        result = host.run("list")
        assert result.returncode == 1 and str(path) in result.stderr
        assert path.read_text() == "not a database" * 100


def test_profile_measures_a_task_and_placement_uses_it(host, pipeline):
    profile = host.json("profile", "--steps", 50, "--", *toy("Leaker"))
    assert profile["steps"] >= 50 and profile["step_s"] >= 0.001
    assert 80e6 < profile["memory_bytes"] < 260e6
    pipeline(memory_bytes=50 * 10**6)
    assert "of memory free and the task needs" in host.task(host.submit(*toy("Leaker")))["reason"]
    failed = host.run("profile", "--", *toy("Raiser"))
    assert failed.returncode == 1 and "no such record" in failed.stderr


def test_one_command_lists_other_hosts_through_a_launcher(host):
    host.submit("true", name="here")
    other = {"version": 1, "host": "far", "manager": True, "tasks": [host.task(1) | {"name": "there"}]}
    (host.home / "far").write_text(
        "srun: job 7 queued\n3: " + json.dumps(other, separators=(",", ":")) + "\n"
    )
    launchers = ["--via", "env", "--via", "env", "--via", f"cat {host.home}/far; true"]
    tasks = host.json("list", *launchers)["tasks"]
    assert [(task["host"], task["name"]) for task in tasks] == [
        (socket.gethostname(), "here"),
        ("far", "there"),
    ]
    assert host.output("list", *launchers).splitlines()[2].split()[:3] == ["far", "1", "there"]
    assert "printed no task list" in host.run("list", "--via", "false").stderr


def test_the_report_adds_up_and_keeps_names_as_text(host, pipeline):
    name = "</script><b>\x1b[31m"
    stage = pipeline(job=name)
    host.await_end(host.submit(*toy("Sleeper", 0.01, 20), name=name))
    stage.stop()
    until(lambda: not host.json("report")["stages"][0]["attached"], "the stage to end")
    report = host.json("report", "--price", 2, "--side-price", 1, "--html", host.home / "page.html")
    (found,) = report["stages"]
    assert found["bubble_s"] == pytest.approx(sum(end - start for start, end in stage.bubbles), rel=0.2)
    assert [(kind["kind"], kind["count"]) for kind in found["kinds"]] == [
        ("await-gradient", len(stage.bubbles))
    ]
    assert 0.1 < found["harvested_s"] <= found["bubble_s"]
    increase = report["jobs"][0]["time_increase"]
    assert increase["low"] <= increase["mean"] <= increase["high"]
    gross = found["harvested_s"] / (2 * (found["seconds"] - found["delay_s"]))
    assert report["cost"]["saving_share"] == pytest.approx(gross - increase["mean"])
    page = (host.home / "page.html").read_text()
    assert "await-gradient" in page and "</script><b>" not in page
    assert "\x1b" not in host.output("report") + host.output("list")


def test_the_program_runs_through_millrace_and_through_python(host, millrace):
    for command in ([millrace, "harvest"], [sys.executable, "-m", "millrace.harvest"]):
        assert json.loads(subprocess.check_output([*command, "list", "--json"], env=host.environment))[
            "manager"
        ]


def test_a_stage_needs_no_manager_and_refuses_bad_options(monkeypatch, tmp_path):
    monkeypatch.setenv("MILLRACE_HOME", str(tmp_path / "absent"))
    with harvest.Stage() as stage:
        for label in range(1500):
            with stage.bubble(f"wait#{label}"), harvest.suspend():
                pass
        assert stage.activity().bubble_s > 0 and not stage.activity().connected
    for options in ({"device": "tpu"}, {"device": "cuda:x"}, {"slowdown_budget": 5}, {"index": -1}):
        with pytest.raises(ValueError):
            harvest.Stage(**options)


def test_an_unsupported_trainer_is_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", type("module", (), {"__version__": "99.0"}))
    engine = type("PipelineEngine", (), {"__module__": "deepspeed.runtime.pipe.engine"})()
    for trainer, message in (
        (engine, "deepspeed 99.0: it has no _INSTRUCTION_MAP"),
        (object(), "is neither"),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert harvest.attach(trainer) is None
        assert len(caught) == 1 and message in str(caught[0].message)
    assert not vars(engine)
