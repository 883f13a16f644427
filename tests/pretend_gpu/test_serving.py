"""Real servers on the pretend GPU: their texts, and what they ask of the device."""

import os
import shutil
import subprocess

import pytest

from benchmarks.gpu.arrivals import Arrivals
from benchmarks.gpu.counts import DENSE, HYBRID, PLAIN, TOP_P, Case, count, random_model
from tests.architectures.models import KINDS, compare_cuts, faults, write_model
from tests.pretend_gpu.launches import DEVICE, Log, variables
from tests.serving.cluster import MILLRACE, Cluster, import_model
from tests.serving.stores import SEGMENT_TOKENS
from tests.serving.streams import prompts, results, stream_all

PROMPT = "The old mill stood by the river, and"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as made:
        yield made


@pytest.mark.parametrize(
    "kind, device, settings",
    [
        *((kind, DEVICE, {}) for kind in KINDS),
        *((kind, DEVICE, {"rules": "vulkan"}) for kind in ("dense", "MLA", "window", "delta-net")),
        *((kind, "pretend:0,1", {"count": 2}) for kind in ("dense", "window", "delta-net")),
    ],
)
def test_logits_are_llama_cpps_at_every_cut(kind, device, settings, tmp_path, monkeypatch):
    for name, value in variables(**settings).items():
        monkeypatch.setenv(name, value)
    assert faults(compare_cuts(write_model(tmp_path, KINDS[kind]), device), its_limit=2e-3) == []


@pytest.mark.parametrize(
    "case",
    [
        Case("CUDA", Arrivals(32, 5, flags=TOP_P)),
        Case(
            "Vulkan, with a full prefix cache",
            Arrivals(32, 3),
            ("--no-speculation",),
            {"rules": "vulkan"},
            memory="800MB",
        ),
        Case("q8_0", Arrivals(32, 5), (*PLAIN, "--kv-type=q8_0")),
    ],
    ids=lambda case: case.name,
)
def test_under_load_attention_is_tight_and_graphs_are_replayed(case, tmp_path):
    """Two layers of the benchmark's model, and so a sixteenth of its vocabulary."""
    totals = count(case, random_model(*DENSE, "2"), tmp_path)
    assert 1 < totals.covered <= 1.5
    assert totals.allocations == 0
    assert totals.bytes_to_host < 1e6 / 8
    # The store takes each token's 8 KiB of KV at most once, in whole segments.
    kv_bytes = 8192 * sum(prompt + reply + SEGMENT_TOKENS for prompt, reply in case.load.lengths())
    assert totals.saved_bytes * totals.steps <= (0 if "--no-prefix-cache" in case.flags else kv_bytes)
    assert totals.replayed >= 0.7 if "rules" not in case.device else totals.builds < 0.3 * totals.steps


def test_nearly_all_of_a_gpu_holds_weights_and_kv(cluster):
    gguf = random_model(*DENSE, "2")
    cluster.serve(gguf)
    cluster.variables = variables(hollow=1, bytes=85e9)
    cluster.worker("gpu", "--device", DEVICE, "--model", gguf)
    cluster.wait_healthy()
    assert cluster.nodes()["gpu"]["memory_bytes"] >= 0.94 * 85e9


def test_a_second_model_is_timed_and_served_beside_one_that_filled_the_gpu(cluster):
    first, second = random_model(*DENSE, "2"), random_model(*DENSE, "1")
    cluster.serve(first, "--context", 4096)
    cluster.variables = variables(hollow=1, bytes=4e9)
    cluster.worker("gpu", "--device", DEVICE, "--model", first, "--model", second)
    assert cluster.complete("t300", 2, ignore_eos=True)
    subprocess.run([MILLRACE, "models", "add", second, "--url", cluster.url], check=True, timeout=120)
    assert cluster.complete("t300", 2, ignore_eos=True, model=str(second))
    assert cluster.complete("t300", 2, ignore_eos=True)


def texts(folder, model, requests, *flags, **settings):
    """On the CPU, unless there are `settings` for the pretend GPU."""
    with Cluster(folder) as cluster:
        cluster.serve(model, "--context", 128, *flags)
        cluster.variables = variables(**settings)
        cluster.worker("only", "--device", DEVICE if settings else "cpu", "--memory", "1GB", "--model", model)
        return requests(cluster), cluster.describe()


def test_seeded_draws_are_the_same_alone_in_a_crowd_and_on_the_cpu(tmp_path):
    model = import_model("distilbert/distilgpt2", "f32")

    def crowd(cluster):
        return results(stream_all(cluster, prompts(6), 10, temperature=0.8, top_p=0.9, seed=7))

    def one_by_one(cluster):
        return [
            results(stream_all(cluster, [prompt], 10, temperature=0.8, top_p=0.9, seed=7))[0]
            for prompt in prompts(6)
        ]

    (together, apart), _ = texts(
        tmp_path / "gpu", model, lambda cluster: (crowd(cluster), one_by_one(cluster)), rules="cuda"
    )
    assert together == apart == texts(tmp_path / "cpu", model, crowd)[0]


def test_the_states_and_snapshots_for_a_hybrids_drafts_stay_on_the_gpu(cluster, tmp_path):
    """One snapshot of these four layers is 10 MB. A single row of logits comes whole."""
    model = random_model(*HYBRID[:2], "4")
    log = Log(tmp_path / "launches")
    cluster.serve(model, "--context", 1024, "--no-prefix-cache")
    cluster.variables = variables(hollow=1, repeats=0.7, log=log.path)
    cluster.worker("gpu", "--device", DEVICE, "--memory", "3GB", "--model", model)
    cluster.wait_healthy()
    cluster.complete("t300", 300, ignore_eos=True)
    counts = cluster.describe()["requests"]
    assert counts["guessed_tokens"] > 0 and counts["drafted_tokens"] > counts["accepted_drafts"] > 0
    row_of_logits = 4 * 248320 // 16
    assert max(launch.bytes_to_host for launch in log.take()[-100:]) <= row_of_logits


def test_a_windows_snapshot_is_one_copy(tmp_path):
    log = Log(tmp_path / "launches")

    def two_turns(cluster):
        cluster.complete(PROMPT, 2)
        log.take()
        return [cluster.complete(PROMPT * 2 + end, 8) for end in ("then", "so")]

    texts(tmp_path, write_model(tmp_path, KINDS["window"]), two_turns, log=log.path)
    assert max(launch.blocking_copies for launch in log.take()) < 24


def test_a_back_end_that_cannot_load_says_why(tmp_path):
    built = MILLRACE.parents[1] / "llama" / "bin"
    for library in built.glob("libggml*"):
        shutil.copy(library, tmp_path)
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu" / "libggml-cuda.so").write_text("not a library" * 100)
    command = [MILLRACE, "profile", "smollm2-135m", "--device", "cuda", "--json"]
    preloaded = {"LD_PRELOAD": str(next(tmp_path.glob("libggml-base.so.*")))}
    done = subprocess.run(command, env=os.environ | preloaded, capture_output=True, text=True)
    assert "libggml-cuda.so offers no GPU" in done.stderr and "invalid ELF header" in done.stderr
    assert done.returncode != 0
