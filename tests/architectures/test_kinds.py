"""Each kind of model gives llama.cpp's logits at every cut, and the same text however it is served."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest
from gguf import GGUFReader

from benchmarks.serving.rig import Link
from tests.architectures.models import KINDS, compare_cuts, faults, write_model, write_models
from tests.serving.cluster import Cluster, wait_until
from tests.serving.streams import Stream, results

# Among two tokens the text often repeats by chance, and then goes another way: drafts are made and rejected.
TWO_TOKENS = {"logit_bias": {"5": 30, "9": 30}, "temperature": 1, "seed": 1}
SYSTEM = [37 * i % 128 for i in range(70)]
PROMPTS = [[stream, *SYSTEM[: 12 + 9 * stream]] for stream in range(4)]


@pytest.fixture(scope="module", params=KINDS)
def gguf(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_models(folder, [KINDS[request.param]])
    yield (path := folder / f"{KINDS[request.param]}.gguf")
    path.unlink()


def test_logits_equal_llama_cpps_at_every_cut(gguf):
    result = compare_cuts(gguf)
    assert faults(result) == []
    assert len(result["cuts"]) >= 4
    assert result["batching"] == 0


def chats(cluster):
    """Three chats with one system prompt, the last with a second turn. Gives texts and cached tokens."""

    def ask(prompt):
        body = cluster.request(prompt, 8) | {"ignore_eos": True}
        with cluster.open("/v1/completions", body) as response:
            reply = json.load(response)
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    questions = [[token] * 20 for token in (1, 2, 3)]
    return [ask(SYSTEM + text) for text in [*questions, questions[-1] + [4] * 20]]


def start_streams(cluster):
    return [Stream(cluster, prompt, 64) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def undisturbed(gguf, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("one")) as cluster:
        cluster.serve(gguf, "--workers", 1, "--threads", 1, "--no-speculation", "--no-prefix-cache")
        return {
            "streams": [Stream(cluster, prompt, 64).result() for prompt in PROMPTS],
            "chats": [text for text, _ in chats(cluster)],
            "drafted": Stream(cluster, PROMPTS[0], 64, **TWO_TOKENS).result(),
        }


@pytest.mark.parametrize("cuts", [[2], [1, 3]], ids=["two workers", "three workers"])
def test_served_text_is_that_of_an_undisturbed_worker(gguf, undisturbed, cuts, millrace, tmp_path):
    ends = [0, *cuts, json.loads(subprocess.check_output([millrace, "import", gguf, "--json"]))["layers"]]
    layout = {f"worker-{i}": (ends[i], ends[i + 1]) for i in range(len(cuts) + 1)}
    with Cluster(tmp_path) as cluster, ExitStack() as stack:
        cluster.serve(gguf, "--plan", cluster.plan(layout))
        for name in layout:
            # Over a slow link drafts pay, however fast or busy this machine is.
            link = Link(stack, int(cluster.address.rsplit(":", 1)[1])).slow_down()
            cluster.worker(name, "--device", "cpu", "--join", link.address)
        cluster.wait_for_layout(layout)

        assert Stream(cluster, PROMPTS[0], 64, **TWO_TOKENS).result() == undisturbed["drafted"]
        counts = cluster.describe()["requests"]
        assert counts["drafted_tokens"] > counts["accepted_drafts"]

        texts, cached = zip(*chats(cluster), strict=True)
        assert list(texts) == undisturbed["chats"]
        assert cached[2] >= 64 and cached[3] >= 78

        assert results(start_streams(cluster)) == undisturbed["streams"]

        streams = start_streams(cluster)
        wait_until(lambda: all(stream.text for stream in streams), "every stream's first token")
        cluster.workers["worker-1"].signal(signal.SIGKILL)
        assert results(streams) == undisturbed["streams"]
        assert cluster.describe()["requests"]["resumed"] > 0


def test_a_quantized_cache_gives_the_same_text_split_and_reused(gguf, tmp_path_factory):
    texts = []
    for flags in (["--workers", 1, "--no-prefix-cache"], ["--workers", 2]):
        with Cluster(tmp_path_factory.mktemp("q8")) as cluster:
            cluster.serve(gguf, "--kv-type", "q8_0", "--threads", 1, "--context", 256, *flags)
            texts.append([text for text, _ in chats(cluster)])
            assert "stored as f16" not in cluster.coordinator.log
    assert texts[0] == texts[1]


def test_a_conversation_longer_than_the_cache_of_windows_goes_on_from_its_end(tmp_path):
    model = write_model(tmp_path, KINDS["window"])
    GGUFReader(model, "r+").fields["gpt-oss.context_length"].parts[-1][:] = 8192
    history = [37 * i % 128 for i in range(4000)]
    with Cluster(tmp_path) as cluster:
        cluster.serve(model, "--workers", 1, "--threads", 1)
        for prompt in (history, [*history, 1]):
            Stream(cluster, prompt, 1).result()
        counts = cluster.describe()["requests"]
        assert (counts["cached_tokens"], counts["resumed"]) == (4000, 0)
