"""A conversation outlives its place in memory, its workers and its split, with the same numbers."""

import json
import random
import shutil
import signal
from contextlib import ExitStack

import pytest

from benchmarks.serving.rig import Link
from benchmarks.serving.servers import layers_of
from tests.architectures.models import GROUP_KINDS, KINDS, write_model
from tests.architectures.test_drafters import split_in_two
from tests.pretend_gpu import launches
from tests.scripted_model import rewrite
from tests.serving.cluster import TOKEN, wait_until
from tests.serving.stores import (
    SEGMENT_TOKENS,
    counter,
    evict_everything,
    restored_tokens,
    stored_files,
    wait_stored,
)
from tests.serving.streams import Stream

HISTORY = random.Random(1).choices(range(128), k=1500)
NEXT_TURN = HISTORY + [7] * 50
NEARLY_ALL = len(HISTORY) - SEGMENT_TOKENS
BOTH = ["experts", "delta-net"]  # One kind that can be cut back to any token, and one that cannot.


def long_model(folder, name):
    source = write_model(folder, name)
    architecture = name.rsplit("-", 1)[0]
    # The models with an MTP layer name a window that they do not compute, which would bound their context.
    keys = ["context_length", *["attention.sliding_window"] * name.endswith("+mtp")]
    return rewrite(source, folder / "long.gguf", {f"{architecture}.{key}": 8192 for key in keys})


def halves(model, cut=2):
    return {"first": (0, cut), "last": (cut, layers_of(model))}


def start(cluster, model, layout, *worker_flags, shares=None, flags=(), token=TOKEN):
    cluster.serve(model, "--plan", cluster.plan(layout, shares), *flags, token=token)
    device = () if "--device" in worker_flags else ("--device", "cpu")
    for name in layout:
        cluster.worker(name, *device, *worker_flags, token=token)
    cluster.wait_for_layout(layout)


def ask(cluster, prompt, key=None, **more):
    """Gives the count of cached tokens, and the log-probabilities of a greedy reply."""
    body = cluster.request(prompt, 4) | {"logprobs": 1, "ignore_eos": True} | more
    with cluster.open("/v1/completions", body, key=key) as response:
        reply = json.load(response)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"][
        "token_logprobs"
    ]


def hold_a_conversation(cluster):
    """Gives the log-probabilities that its next turn should have."""
    ask(cluster, HISTORY)
    wait_stored(cluster, cluster.layout(), len(HISTORY))
    return ask(cluster, NEXT_TURN, cache_prompt=False)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_outlives_every_process_and_takes_another_split(cluster, tmp_path, kind):
    model = long_model(tmp_path, KINDS[kind])
    start(cluster, model, halves(model, 2))
    expected = hold_a_conversation(cluster)
    cluster.kill_all()
    start(cluster, model, halves(model, 1))
    cached, scores = ask(cluster, NEXT_TURN)
    # That kind keeps llama.cpp's attention, whose rounding depends on how the prompt was cut into batches.
    tolerance = 1e-4 if kind == "hyper-connections" else 0
    assert cached >= NEARLY_ALL and scores == pytest.approx(expected, abs=tolerance, rel=0)


@pytest.mark.parametrize("kind", BOTH)
def test_a_group_and_a_pipeline_take_each_others_conversations(cluster, tmp_path, kind):
    model = long_model(tmp_path, GROUP_KINDS[kind])
    group = {
        "layout": dict.fromkeys(["first", "last"], (0, layers_of(model))),
        "shares": {"first": 1, "last": 1},
    }
    start(cluster, model, **group)
    ask(cluster, HISTORY[:700])
    wait_stored(cluster, ["first"], 700)
    cluster.kill_all()
    start(cluster, model, halves(model))
    assert ask(cluster, HISTORY)[0] >= 700 - SEGMENT_TOKENS
    expected = hold_a_conversation(cluster)
    cluster.kill_all()
    start(cluster, model, **group)
    cached, scores = ask(cluster, NEXT_TURN)
    assert cached >= NEARLY_ALL and scores == pytest.approx(expected, abs=1e-3)


def test_a_model_with_an_mtp_layer_is_restored_and_goes_on_drafting(tmp_path):
    model = long_model(tmp_path, "qwen35moe-moe+mtp")
    with split_in_two(model, tmp_path) as cluster:
        hold_a_conversation(cluster)
        expected = Stream(cluster, NEXT_TURN, 32, cache_prompt=False).result()
    with split_in_two(model, tmp_path) as cluster:
        assert Stream(cluster, NEXT_TURN, 32).result() == expected
        assert restored_tokens(cluster) >= NEARLY_ALL and counter(cluster, "guessed_tokens") > 0


@pytest.mark.parametrize("kind", BOTH)
def test_a_gpu_saves_without_a_blocking_copy_or_an_allocation_and_a_cpu_restores(cluster, tmp_path, kind):
    model = long_model(tmp_path, KINDS[kind])
    whole = {"first": (0, layers_of(model))}
    blocking = {}
    for disk in ("0", "1GB"):
        cluster.kill_all()
        log = launches.Log(tmp_path / f"{disk}.jsonl")
        cluster.variables = launches.variables(log=log.path)
        start(
            cluster, model, whole, "--device", launches.DEVICE, "--kv-disk", disk, flags=["--no-speculation"]
        )
        ask(cluster, [1, 2])
        log.take()
        ask(cluster, HISTORY)
        ask(cluster, [3, 4])
        steps = log.take()
        assert sum(step.allocations for step in steps) == 0
        blocking[disk] = sum(step.blocking_copies for step in steps) / len(steps)
    assert blocking["1GB"] <= 1.1 * blocking["0"]
    expected = hold_a_conversation(cluster)
    cluster.kill_all()
    start(cluster, model, whole)
    cached, scores = ask(cluster, NEXT_TURN)
    assert cached >= NEARLY_ALL and scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", BOTH)
def test_an_evicted_conversation_comes_back_from_the_disk(cluster, tmp_path, kind):
    model = long_model(tmp_path, KINDS[kind])
    start(cluster, model, halves(model))
    expected = hold_a_conversation(cluster)
    evict_everything(cluster)
    cached, scores = ask(cluster, NEXT_TURN)
    assert cached == restored_tokens(cluster) >= NEARLY_ALL and scores == expected


@pytest.mark.parametrize("kind", [*BOTH, "window"])
def test_a_stream_keeps_its_history_through_a_drain_a_new_split_and_a_lost_disk(cluster, tmp_path, kind):
    model = long_model(tmp_path, KINDS[kind])
    layout = halves(model)
    with ExitStack() as stack:
        cluster.serve(model, "--plan", cluster.plan(layout), "--no-speculation")
        # The delay makes the reply last, however fast this machine is.
        link = Link(stack, int(cluster.address.rsplit(":", 1)[1]))
        cluster.worker("first", "--device", "cpu", "--join", link.address)
        cluster.worker("last", "--device", "cpu")
        cluster.wait_for_layout(layout)
        expected = Stream(cluster, HISTORY, 3000, cache_prompt=False).result()
        link.slow_down(1.0)
        computed = counter(cluster, "computed_tokens")
        stream = Stream(cluster, HISTORY, 3000)
        link.slow_down(0.1)

        def wait_for_tokens_from(layers):
            cluster.wait_for_layout(layers)
            count = len(stream.arrivals_s)
            wait_until(lambda: len(stream.arrivals_s) > count + 32, "the stream to go on")

        def lose_the_last_disk(how):
            cluster.workers["last"].signal(how)
            cluster.workers["last"].wait()
            shutil.rmtree(cluster.home("last"))
            wait_for_tokens_from({"first": (0, layout["last"][1])})

        wait_for_tokens_from(layout)
        lose_the_last_disk(signal.SIGTERM)
        cluster.worker("last", "--device", "cpu")
        wait_for_tokens_from(layout)
        assert counter(cluster, "computed_tokens") - computed <= len(HISTORY) + 2 * SEGMENT_TOKENS
        wait_stored(cluster, ["first"], len(HISTORY))
        lose_the_last_disk(signal.SIGKILL)
        link.slow_down(0)
        assert stream.result() == expected
        assert counter(cluster, "resumed") == 3
        assert counter(cluster, "computed_tokens") - computed <= len(HISTORY) + 1024


def test_an_edit_and_a_compaction_resume_nearby_in_a_hybrid_model(cluster, tmp_path):
    model = long_model(tmp_path, KINDS["delta-net"])
    start(cluster, model, halves(model))
    history = random.Random(2).choices(range(128), k=7000)
    ask(cluster, history)
    edited = history[:5000] + [9] * 100
    cached, scores = ask(cluster, edited)
    assert cached >= 3000 and scores == ask(cluster, edited, cache_prompt=False)[1]


class TestSafety:
    @pytest.fixture
    def model(self, tmp_path):
        return long_model(tmp_path, KINDS["delta-net"])

    def test_keys_salts_and_private_requests_share_nothing(self, cluster, model, tmp_path):
        (tmp_path / "keys").write_text("ana 1111111111111111\nbo 2222222222222222\n")
        serve = [model, "--api-keys", tmp_path / "keys", "--workers", 1, "--threads", 1]
        cluster.serve(*serve)
        ask(cluster, HISTORY, "1" * 16, cache_prompt=False)
        ask(cluster, [1, 2], "1" * 16)
        assert stored_files(cluster, "coordinator") == []
        ask(cluster, HISTORY, "1" * 16)
        assert cluster.interrupt() == 0
        cluster.serve(*serve)
        assert ask(cluster, NEXT_TURN, "2" * 16)[0] == 0
        assert ask(cluster, NEXT_TURN, "1" * 16, cache_salt="other")[0] == 0
        assert ask(cluster, NEXT_TURN, "1" * 16, cache_prompt=False)[0] == 0
        assert ask(cluster, NEXT_TURN, "1" * 16)[0] >= len(HISTORY) - 12

    def test_the_disk_shows_no_tokens_and_no_kv_and_only_to_its_owner(self, cluster, tmp_path):
        model = long_model(tmp_path, KINDS["dense"])
        start(cluster, model, halves(model))
        # The first layer's values depend only on the token, so plain KV would repeat itself here.
        ask(cluster, [77] * 1500)
        wait_stored(cluster, ["first", "last"], 1500)
        files = stored_files(cluster, "first") + stored_files(cluster, "last")
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
        assert {folder.stat().st_mode & 0o777 for path in files for folder in path.parents[:2]} == {0o700}
        for path in files:
            content = path.read_bytes()[64:]
            pieces = [content[at : at + 16] for at in range(0, len(content) - 16, 16)]
            assert len(set(pieces)) == len(pieces)
        spellings = [(77).to_bytes(width, "little") * 16 for width in (1, 2, 4)] + [
            b"77,77,77",
            b"77, 77, 77",
        ]
        for home in ("first", "last", "coordinator"):
            for path in filter(lambda path: path.is_file(), cluster.home(home).rglob("*")):
                assert not any(spelling in path.read_bytes() for spelling in spellings), path

    @pytest.mark.parametrize(
        "harm", ["flipped", "cut", "emptied", "swapped", "removed", "token", "model", "kv type"]
    )
    def test_a_file_that_is_not_right_costs_only_time(self, cluster, model, tmp_path, harm):
        start(cluster, model, halves(model))
        hold_a_conversation(cluster)
        cluster.kill_all()
        files = stored_files(cluster, "first") + stored_files(cluster, "last")
        (files[0].parent / "notes.txt").write_text("not a segment")
        contents = [path.read_bytes() for path in files]
        spoil = {
            "flipped": lambda own, _: own[:-40] + bytes([own[-40] ^ 1]) + own[-39:],
            "cut": lambda own, _: own[: len(own) // 2],
            "emptied": lambda *_: b"",
            "swapped": lambda _, index: contents[index - 2],
        }
        if harm in spoil:
            for index, path in enumerate(files):
                path.write_bytes(spoil[harm](contents[index], index))
        if harm == "model":
            model = rewrite(model, tmp_path / "other.gguf", {"general.name": "another"})
        start(
            cluster,
            model,
            halves(model),
            flags=["--kv-type", "q8_0"] * (harm == "kv type"),
            token="another cluster's token" if harm == "token" else TOKEN,
        )
        if harm == "removed":
            for path in files:
                path.unlink()
        assert ask(cluster, NEXT_TURN) == ask(cluster, NEXT_TURN, cache_prompt=False)

    def test_the_store_keeps_to_its_bound_and_its_age(self, cluster, model):
        whole = {"first": (0, layers_of(model))}
        start(cluster, model, whole, "--kv-disk", "0")
        ask(cluster, HISTORY)
        assert not list(cluster.home("first").glob("**/conversations"))
        cluster.kill_all()

        start(cluster, model, whole)
        hold_a_conversation(cluster)
        one = cluster.nodes()["first"]["stored_bytes"]
        cluster.kill_all()
        start(cluster, model, whole, "--kv-disk", f"{2 * one}B", "--kv-max-age", "3s")
        for salt in "abcd":
            ask(cluster, HISTORY, cache_salt=salt)
            assert 0 < cluster.nodes()["first"]["stored_bytes"] <= 2 * one
        wait_until(lambda: not stored_files(cluster, "first"), "the files to grow old")

    def test_a_disk_that_cannot_be_written_costs_only_time(self, cluster, model):
        start(cluster, model, {"first": (0, layers_of(model))})
        worker = cluster.workers["first"]
        [folder] = (cluster.home("first") / "cache" / "conversations").iterdir()
        folder.rmdir()
        folder.touch()
        ask(cluster, HISTORY)
        wait_until(lambda: "conversations are not being stored" in worker.log, "the warning")
        assert ask(cluster, NEXT_TURN)[1] == ask(cluster, NEXT_TURN, cache_prompt=False)[1]
