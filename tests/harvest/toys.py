"""Side tasks, well and badly behaved: python toys.py CLASS [NUMBER...]. Each prints what it does."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import time
from pathlib import Path

from millrace import harvest


def toy(name, *numbers):
    """The command that runs one."""
    return [sys.executable, "-S", __file__, name, *map(str, numbers)]


def state_of(process):
    """The kernel's letter for it, such as T for stopped; None once it is gone."""
    with contextlib.suppress(OSError):
        letter = Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()[0]
        return None if letter == "Z" else letter


def printed(host, task, word):
    """The numbers after `word` on each line of the task's log that starts with it."""
    lines = [line.split() for line in host.output("logs", task).splitlines()]
    return [[float(number) for number in line[1:]] for line in lines if line[:1] == [word]]


def processes(host, task):
    return [int(line[0]) for line in printed(host, task, "pid")]


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


class Sleeper(harvest.IterativeTask):
    def __init__(self, step_s=0.005, steps=float("inf")):
        self.step_s, self.steps, self.done = step_s, steps, 0

    def create(self):
        say("pid", os.getpid())

    def step(self):
        start_s = time.monotonic()
        self.work()
        self.done += 1
        say("step", self.done, start_s, time.monotonic())
        return self.done < self.steps

    def work(self):
        time.sleep(self.step_s)


class Saver(Sleeper):
    def save(self, folder):
        (folder / "done").write_text(str(self.done))

    def restore(self, folder):
        self.done = int((folder / "done").read_text())


class SlowSaver(Saver):
    def save(self, folder):
        time.sleep(0.3)
        super().save(folder)


class HelperEnder(Sleeper):
    def work(self):
        if (helper := os.fork()) == 0:
            time.sleep(300)
        time.sleep(0.05)
        os.kill(helper, signal.SIGTERM)
        os.waitpid(helper, 0)


class FailingSaver(Sleeper):
    def save(self, folder):
        raise OSError("no space left")


class HangingSaver(Sleeper):
    def save(self, folder):
        time.sleep(4)


class Importer(Sleeper):
    def __init__(self):
        super().__init__()
        time.sleep(11)
        start_s = time.monotonic()
        for _ in range(100):
            time.sleep(0.01)
        say("imported", time.monotonic() - start_s)


class Talker(Sleeper):
    def create(self):
        say("create")

    def init(self):
        say("init")

    def start(self):
        say("start")

    def pause(self):
        say("pause")

    def stop(self):
        say("stop")


class Crasher(Sleeper):
    def work(self):
        if self.done == 3:
            os.kill(os.getpid(), signal.SIGSEGV)


class Raiser(Sleeper):
    def work(self):
        raise ValueError("no such record")


class Leaker(Sleeper):
    """Leaks 2 MB a step, up to 200 MB."""

    hoard = []

    def work(self):
        if self.done < 100:
            self.hoard.append(b"x" * 2_000_000)
        time.sleep(0.001)


class Hanger(Sleeper):
    """Its fourth step never ends, and it ignores every signal that it can."""

    def work(self):
        for number in (signal.SIGTERM, signal.SIGTSTP, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if self.done == 3:
            say("hung")
            for _ in range(60_000):
                time.sleep(0.005)


class InitHanger(Sleeper):
    def init(self):
        time.sleep(300)


class LateHanger(Sleeper):
    """It hangs after several steps that are far longer than any bubble."""

    def work(self):
        for _ in range(1 if self.done < 10 else 60 if self.done < 16 else 60_000):
            time.sleep(0.005)


class Straggler(Sleeper):
    """Its steps become far longer than any bubble."""

    def work(self):
        for _ in range(1 if self.done < 10 else 80):
            time.sleep(0.005)


class Forker(Sleeper):
    """Leaves a daemon behind, in a session of its own."""

    def create(self):
        super().create()
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                say("pid", os.getpid())
                time.sleep(300)
            os._exit(0)
        os.wait()


class Kernels(Saver):
    """Queues work on the fake GPU without waiting for it, and holds `megabytes` there."""

    def __init__(self, step_s=0.02, megabytes=100, fault_at=-1):
        super().__init__(step_s)
        self.megabytes, self.fault_at = megabytes, fault_at

    def init(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        (Path(os.environ["FAKE_GPU"]) / str(os.getpid())).write_text(str(int(self.megabytes * 1e6)))
        with open(Path(os.environ["FAKE_GPU"]).parent / "dev" / "nvidia0", "r+b") as device:
            self.mapped = mmap.mmap(device.fileno(), 0)
        say(harvest.device(), *(f"{name}={value}" for name, value in os.environ.items() if "CUDA" in name))

    def work(self):
        self.driver.fake_kernel(ctypes.c_double(self.step_s))
        if self.done == self.fault_at:
            self.driver.fake_fault()


if __name__ == "__main__":
    harvest.run(globals()[sys.argv[1]](*map(float, sys.argv[2:])))
    say("result")
