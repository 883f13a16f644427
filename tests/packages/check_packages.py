"""Uses every kind of installation as a stranger would. `make check-packages` runs this; `make test` does not.

What was installed runs in a mount namespace in which the checkout and build/ are empty. It needs unshare,
micromamba, and the system's python3, cmake and C++ compiler. The last commit is what the git URL installs.
"""

import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import checkpoints
import pytest

from tests.serving import cluster as serving

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "build" / "dist"
HIDDEN = {ROOT, *(path.resolve() for path in (ROOT / "build").iterdir() if path.is_symlink())}
USERS_PATH = ":".join(
    folder
    for folder in os.environ["PATH"].split(":")
    if not Path(folder).resolve().is_relative_to((ROOT / "build" / "env").resolve())
)
HIDE = 'while [ "$1" != -- ]; do mount -t tmpfs hidden "$1" || exit; shift; done; shift; cd / && exec "$@"'
AS_A_USER = ["env", "-u", "CC", "-u", "CXX", "-u", "MAKEFLAGS", f"PATH={USERS_PATH}"]
OUTSIDE = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    HIDE,
    "hide",
    *map(str, HIDDEN),
    "--",
    *AS_A_USER,
]

MODEL = "distilbert/distilgpt2"
TRAINER = """
import time, torch
from millrace import harvest

model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with harvest.Stage(index=0, device="cpu", slowdown_budget=0.5) as stage:
    for _ in range(5000):
        model(torch.randn(256, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with stage.bubble("await-gradient"):
            time.sleep(0.05)
"""
PYTHON_TASK = """
from millrace import harvest

class Count(harvest.IterativeTask):
    steps = 0
    def step(self):
        self.steps += 1
        return self.steps < 50

harvest.run(Count())
"""
CPP_TASK = """
#include <millrace/task.h>

struct Count : millrace::harvest::IterativeTask {
  int steps = 0;
  bool step() override { return ++steps < 50; }
};

int main() {
  Count count;
  return millrace::harvest::run(count) ? 0 : 1;
}
"""
CPP_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(count CXX)
find_package(millrace 0.1 REQUIRED)
add_executable(count count.cpp)
target_link_libraries(count PRIVATE millrace::harvest)
"""


def run(*command, prefix=OUTSIDE):
    return subprocess.run([*prefix, *command], check=True, stdout=subprocess.PIPE, text=True).stdout


def virtual_environment(folder):
    run("python3", "-m", "venv", folder)
    return folder


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    shutil.copytree(DIST, folder / "dist")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def from_conda(scratch):
    tool = shutil.which("micromamba") or shutil.copy(ROOT / "build" / "tools" / "micromamba", scratch)
    channels = ["--override-channels", "--channel", scratch / "dist" / "conda", "--channel", "conda-forge"]
    run(tool, "create", "--yes", "--quiet", "--prefix", scratch / "conda", *channels, "millrace")
    return scratch / "conda"


@pytest.fixture(scope="module")
def from_make(scratch):
    run("make", "-C", ROOT, "install", f"PREFIX={scratch / 'first place'}", prefix=[])
    return (scratch / "first place").rename(scratch / "moved")


@pytest.fixture(scope="module")
def from_git(scratch):
    folder = virtual_environment(scratch / "git")
    run(folder / "bin" / "pip", "install", "--no-cache-dir", f"git+{ROOT.as_uri()}", prefix=AS_A_USER)
    return folder


@pytest.fixture(scope="module")
def archived_worker(scratch):
    with tarfile.open(next(DIST.glob("millrace-worker-*.tar.gz"))) as archive:
        archive.extractall(scratch / "unpacked here", filter="data")
    return next((scratch / "unpacked here").glob("*/bin/millrace-worker"))


@pytest.fixture(scope="module")
def from_wheel(scratch):
    folder = virtual_environment(scratch / "wheel")
    run(folder / "bin" / "pip", "install", "--no-compile", "torch", next((scratch / "dist").glob("*.whl")))
    return folder


class Processes(serving.Cluster):
    def use(self, program):
        self.program = program
        return self

    def reply(self):
        serving.wait_until(lambda: self.open("/health").status == 200, "the model to load", 300)
        request = {"model": MODEL, "prompt": "1, 2, 3, 4, 5,", "max_tokens": 4, "temperature": 0}
        return json.load(self.open("/v1/completions", request))["choices"][0]["text"]


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


@pytest.mark.parametrize("installation", ["from_conda", "from_make", "from_git"])
def test_an_installation_serves_a_model(installation, processes, request):
    prefix = request.getfixturevalue(installation)
    processes.use(prefix / "bin" / "millrace").serve(
        MODEL, "--quantize", "q8_0", "--workers", 2, prefix=OUTSIDE
    )
    assert processes.reply() == " 6, 7,"


@pytest.mark.parametrize("installation", ["from_conda", "from_git"])
def test_an_installation_has_the_python_api(installation, request):
    python = request.getfixturevalue(installation) / "bin" / "python"
    assert "submit" in run(python, "-m", "millrace.harvest", "--help")


def test_the_worker_archive_joins(from_conda, archived_worker, processes):
    processes.use(from_conda / "bin" / "millrace").serve(MODEL, "--quantize", "q8_0", prefix=OUTSIDE)
    processes.use(archived_worker).start("archive", "--join", processes.address, prefix=OUTSIDE)
    assert processes.reply() == " 6, 7,"


@pytest.mark.parametrize(("processor", "kernels"), [("Haswell", "avx2"), ("Nehalem", "baseline")])
def test_the_worker_archive_runs_on_older_processors(processor, kernels, archived_worker, processes):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("qemu-user is not installed")
    processes.use(ROOT / "build" / "bin" / "millrace").serve(checkpoints.gguf("llama", "q8_0"))
    emulated = [*OUTSIDE, "qemu-x86_64", "-cpu", processor]
    worker = processes.use(archived_worker).start(
        "old", "--join", processes.address, "--threads", 1, prefix=emulated
    )
    processes.wait_healthy()
    assert processes.complete("The miller", 4, ignore_eos=True)
    assert f"libggml-cpu-{kernels}.so" in Path(f"/proc/{worker.popen.pid}/maps").read_text()


def harvested_steps(environment, processes, *task):
    manager = environment / "bin" / "millrace-harvest"

    def ask(*arguments):
        command = [*OUTSIDE, f"MILLRACE_HOME={processes.home('host')}", manager, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout

    def stopped():
        return [entry for entry in json.loads(ask("list", "--json"))["tasks"] if entry["state"] == "stopped"]

    processes.use(manager).start("host", "start", prefix=OUTSIDE)
    processes.use(environment / "bin" / "python").start("host", "-c", TRAINER, prefix=OUTSIDE)
    serving.wait_until(lambda: ask("submit", "--", *task), "the manager")
    return serving.wait_until(stopped, "the side task to end")[0]["steps"]


def test_the_wheel_harvests_a_pytorch_job(from_wheel, processes):
    assert harvested_steps(from_wheel, processes, from_wheel / "bin" / "python", "-c", PYTHON_TASK) == 50


@pytest.mark.parametrize("installation", ["from_conda", "from_make"])
def test_a_cpp_side_task_builds_with_find_package(installation, from_wheel, processes, tmp_path, request):
    (tmp_path / "count.cpp").write_text(CPP_TASK)
    (tmp_path / "CMakeLists.txt").write_text(CPP_PROJECT)
    run(
        "cmake",
        "-S",
        tmp_path,
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={request.getfixturevalue(installation)}",
    )
    run("cmake", "--build", tmp_path / "build")
    assert harvested_steps(from_wheel, processes, tmp_path / "build" / "count") == 50
