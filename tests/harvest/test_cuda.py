"""The CUDA and NVML logic, against the fake driver in fake_driver.cpp."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harvest.host import BUILD, Host, until
from tests.harvest.toys import printed, toy

STAGE = [sys.executable, "-S", Path(__file__).with_name("cuda_stage.py")]


def host_with_gpu(tmp_path, budget="100%", **more):
    """Its GPU has 10 GB."""
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu" / "total").write_text(str(10**10))
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia0").write_text("what a process on the GPU has mapped")
    variables = {
        "LD_LIBRARY_PATH": str(BUILD / "cmake" / "tests" / "harvest" / "fake"),
        "FAKE_GPU": str(tmp_path / "gpu"),
        "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path),
    }
    return Host(f"--budget={budget}", **variables, **more)


@pytest.fixture
def gpu(tmp_path):
    with host_with_gpu(tmp_path) as host:
        yield host


def result_of(host, *function):
    return json.loads(subprocess.check_output([*STAGE, *function], env=host.environment, timeout=300))


def hold(gpu, process, gigabytes):
    draft = gpu.home / "draft"
    draft.write_text(str(int(gigabytes * 1e9)))
    os.replace(draft, Path(gpu.environment["FAKE_GPU"]) / str(process.pid))


def test_marks_follow_the_stream_and_a_broken_one_is_one_warning(gpu):
    result = subprocess.run(
        [*STAGE, "probe"], env=gpu.environment, capture_output=True, text=True, timeout=120
    )
    seen = json.loads(result.stdout)
    assert seen["while_the_stream_computes"] < 0.1 <= seen["after_the_stream"] == seen["after_a_capture"]
    assert seen["after_three_replays"] >= seen["after_a_capture"] + 0.03
    assert result.returncode == 0 and result.stderr.count("no longer harvested") == 1


def test_a_gpu_that_the_driver_does_not_show_is_a_warning(gpu):
    script = "from millrace import harvest\nwith harvest.Stage(device='cuda:3').bubble('a'): print('trained')"
    result = subprocess.run(
        [sys.executable, "-c", script], env=gpu.environment, capture_output=True, text=True
    )
    assert result.stdout == "trained\n" and "does not show cuda:3" in result.stderr


def test_a_step_includes_its_gpu_work_and_memory_is_capped_through_nvml(gpu):
    hold(gpu, gpu.spawn(*STAGE), 6)
    honest = gpu.submit(*toy("Kernels", 0.02, 500))
    greedy = gpu.submit(*toy("Kernels", 0.02, 1500), memory="1GB")
    faulty = gpu.submit(*toy("Kernels", 0.02, 100, 2))
    assert "of GPU memory, over its limit of 1" in gpu.await_end(greedy)["reason"]
    assert gpu.await_end(faulty)["result"] == "failed"
    assert "CUDA error 700" in gpu.output("logs", faulty)
    task = gpu.await_task(honest, lambda task: task["steps"] >= 4)
    assert task["step_s"] >= 0.02 and task["memory_bytes"] == 500e6
    log = gpu.output("logs", honest)
    assert "cuda:0" in log and "CUDA_VISIBLE_DEVICES=GPU-00112233-4455-6677-8899-aabbccddeeff" in log
    assert "PINNED_DEVICE_MEM_LIMIT" not in log
    (kind,) = until(
        lambda: (kinds := gpu.json("report")["stages"][0]["kinds"])[0]["free_bytes"] and kinds, "a sample"
    )
    assert kind["free_bytes"] <= 4e9


def test_mps_caps_a_task_and_pressure_evicts_it(gpu):
    (Path(gpu.environment["CUDA_MPS_PIPE_DIRECTORY"]) / "control").touch()
    trainer = gpu.spawn(*STAGE)
    hold(gpu, trainer, 6)
    number = gpu.submit(*toy("Kernels", 0.01, 2000), memory="2GiB")
    gpu.await_task(number, lambda task: task["steps"] >= 2)
    log = gpu.output("logs", number)
    assert "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=2048M" in log and "CUDA_MPS_CLIENT_PRIORITY=1" in log
    hold(gpu, trainer, 7.8)  # There is still room, but not the headroom.
    task = gpu.await_task(number, lambda task: task["state"] == "submitted")
    assert "the driver could not move it to the host" in task["reason"]
    hold(gpu, trainer, 1)
    assert "it has 1.7" in gpu.task(number)["reason"]
    trainer.kill()
    until(lambda: "no stage" in gpu.task(number)["reason"], "the stage to end")
    gpu.spawn(*STAGE)
    gpu.await_task(number, lambda again: again["steps"] > task["steps"])
    assert [step[0] for step in printed(gpu, number, "step")].count(1) == 1


def test_pressure_moves_a_task_to_the_host_and_it_goes_on_with_the_next_trainer(gpu, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    trainer = gpu.spawn(*STAGE)
    hold(gpu, trainer, 6)
    number = gpu.submit(*toy("Kernels", 0.01, 2000))
    gpu.await_task(number, lambda task: task["steps"] >= 2)
    hold(gpu, trainer, 7.8)
    task = gpu.await_task(number, lambda task: task["state"] == "parked")
    assert "the GPU ran short of memory" in task["reason"]
    [moved] = (tmp_path / "checkpoints").iterdir()
    trainer.kill()
    trainer.wait()
    until(lambda: "no stage" in gpu.task(number)["reason"], "the stage to end")
    gpu.spawn(*STAGE)
    assert gpu.await_task(number, lambda again: again["steps"] > task["steps"] + 1)["runs"] == 1
    assert (tmp_path / "gpu" / moved.name).exists()


def test_a_task_beside_a_mig_instance_sees_that_instance(gpu):
    gpu.environment["FAKE_MIG"] = "1"
    gpu.spawn(*STAGE, "lend")
    number = gpu.submit(*toy("Kernels"))
    gpu.await_task(number, lambda task: task["steps"] >= 1)
    assert "CUDA_VISIBLE_DEVICES=MIG-ab112233" in gpu.output("logs", number)


def test_a_gpu_with_two_stages_takes_no_task(gpu):
    for _ in range(2):
        gpu.spawn(*STAGE)
    number = gpu.submit(*toy("Kernels"))
    gpu.await_task(
        number, lambda task: task["state"] in ("submitted", "parked") and "shares its GPU" in task["reason"]
    )


def test_suspend_outwaits_a_slow_checkpoint_or_raises(tmp_path):
    """The checkpoint takes longer than a keeper may be silent."""
    (tmp_path / "checkpoints").mkdir()
    with host_with_gpu(tmp_path, FAKE_CHECKPOINT_S="6") as host:
        host.submit(*toy("Kernels", 0.005))
        assert result_of(host, "suspensions") == {"hurried": "raised", "plain": [], "during_a_restore": []}


def test_the_budget_holds_when_side_work_only_slows_a_transfer(tmp_path):
    """The bound is the budget's share of the run and of 30 s more. Unchecked, a third of the run is lost."""
    with host_with_gpu(tmp_path, "2%") as host:
        host.submit(*toy("Kernels", 0.003))
        seen = result_of(host, "transfers")
    assert seen["side_steps"] > 20
    assert 0.1 < seen["lost_s"] < 0.02 * (seen["seconds"] + 30) + 0.25


def test_a_stream_gets_no_marks_while_there_is_no_manager(gpu):
    assert result_of(gpu, "marks") == 20
    gpu.manager.kill()
    gpu.manager.wait()
    assert result_of(gpu, "marks") == 0


def test_mps_is_told_before_a_client_is_killed(tmp_path):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f"#!/bin/sh\ncat >>{tmp_path}/orders\necho 4242\n")
    control.chmod(0o755)
    (tmp_path / "control").touch()
    with host_with_gpu(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}") as host:
        host.spawn(*STAGE)
        number = host.submit(*toy("Kernels", 0.01, 1500), memory="1GB")
        assert host.await_end(number)["result"] == "killed"
    [client] = (path.name for path in (tmp_path / "gpu").iterdir() if path.name != "total")
    assert (tmp_path / "orders").read_text().splitlines() == [
        "get_server_list",
        f"terminate_client 4242 {client}",
    ]
