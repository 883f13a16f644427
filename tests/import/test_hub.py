import re
import threading
from pathlib import Path

import checkpoints
import gguf
import pytest
from huggingface_hub import hf_hub_download
from mock_hub import COMMIT, MockHub

WEIGHTS = "model.safetensors"


def files_of(name):
    return {path.name: path.read_bytes() for path in checkpoints.checkpoint(name).iterdir()}


@pytest.fixture
def hub(user):
    hub = MockHub()
    hub.files = files_of("gpt2")
    user.env |= {"HF_ENDPOINT": hub.url + "/", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1,localhost"}
    yield hub
    hub.close()


def unfinished(user):
    return [path.stat().st_size for path in user.hub_cache.rglob("*.incomplete")]


def test_only_what_is_needed_is_downloaded_and_only_once(user, hub):
    hub.files = files_of("qwen3") | {"consolidated.safetensors": b"unused", "../escape": b"unused"}
    path = user.imports("acme/tiny")
    assert user.imports("acme/tiny") == path
    assert hub.served == {name: len(data) for name, data in hub.files.items() if name.startswith("model-")}
    assert len(hub.served) > 1


def test_hugging_face_finds_our_downloads(user, hub):
    user.imports("acme/tiny")
    found = hf_hub_download("acme/tiny", WEIGHTS, cache_dir=user.hub_cache, local_files_only=True)
    assert Path(found).read_bytes() == hub.files[WEIGHTS]


def test_we_find_hugging_faces_downloads_and_never_prune_them(user, hub):
    for name in hub.files:
        theirs = hf_hub_download("acme/tiny", name, cache_dir=user.hub_cache, endpoint=hub.url, token=False)
    hub.served.clear()
    online = user.imports("acme/tiny")
    user.env["HF_HUB_OFFLINE"] = "1"
    assert user.imports("acme/tiny") == user.imports(f"acme/tiny@{COMMIT}") == online
    assert hub.served == {}
    assert [entry["kind"] for entry in user.json("cache", "prune", "--all")["entries"]] == ["import"]
    assert Path(theirs).exists()


def test_our_downloads_are_pruned_by_name(user, hub):
    user.imports("acme/tiny")
    assert [entry["kind"] for entry in user.json("cache", "prune", "acme/tiny")["entries"]] == [
        "import",
        "download",
    ]
    assert list(user.hub_cache.glob("*/blobs/*")) == []
    assert Path(user.imports("acme/tiny")).exists()


def test_offline_without_a_copy(user, hub):
    user.env["HF_HUB_OFFLINE"] = "True"
    assert "HF_HUB_OFFLINE is set" in user.error("import", "acme/tiny", status=1)


def test_a_hub_that_is_down(user, hub):
    path = user.imports("acme/tiny")
    hub.close()
    assert user.imports("acme/tiny") == path
    assert "cannot be reached" in user.error("import", "acme/other", status=1)


def test_a_name_that_is_not_there(user, hub):
    assert "acme/other was not found" in user.error("import", "acme/other")


def test_the_token_goes_to_the_hub_alone(user, hub):
    hub.token = "made-up-for-this-test"
    assert "set HF_TOKEN" in user.error("import", "acme/tiny")
    user.env["HF_TOKEN"] = hub.token
    user.imports("acme/tiny")
    assert WEIGHTS in hub.served and hub.tokens_at_storage == []


def test_an_expired_token_does_not_hide_a_public_model(user, hub):
    hub.expired_token = user.env["HF_TOKEN"] = "made-up-and-expired"
    hub.token = "made-up-for-this-test"
    assert "User Access Token is expired" in user.error("import", "acme/tiny")
    hub.token = None
    user.imports("acme/tiny")


def test_the_token_can_be_held_back(user, hub):
    hub.token = user.env["HF_TOKEN"] = "made-up-for-this-test"
    user.env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    assert "HTTP status 401" in user.error("import", "acme/tiny")


def test_a_refused_connection_is_tried_again(user, hub):
    del user.env["MILLRACE_OUTAGE_S"]
    hub.close()
    run = user.start("import", "acme/tiny")
    assert "trying again" in run.stderr.readline()
    back = MockHub(int(hub.url.rpartition(":")[2]))
    back.files = hub.files
    run.communicate(timeout=120)
    back.close()
    assert run.returncode == 0


@pytest.mark.parametrize(
    "name", ["hf.co/acme/tiny:Q4_0", "https://huggingface.co/acme/tiny", "hf.co/acme/tiny:latest"]
)
def test_a_name_as_other_programs_write_it(name, user, hub):
    hub.files = {"tiny-Q4_0.gguf": checkpoints.gguf("gpt2", "q4_0").read_bytes()}
    assert user.imports(name).endswith("tiny-Q4_0.gguf")


@pytest.mark.parametrize(
    "companion",
    [
        "eagle3-tiny-Q8_0",
        "mtp-tiny-Q4_K_M",
        "dflash-tiny-Q8_0",
        "MTP/tiny-Q8_0-MTP",
        "mmproj-Q8_0",
        "tiny-lora-Q8_0",
    ],
)
def test_a_models_companion_is_not_taken_for_it(companion, user, hub):
    hub.files = dict.fromkeys(
        [f"{companion}.gguf", "tiny-MXFP4.gguf"], checkpoints.gguf("gpt2", "q4_0").read_bytes()
    )
    assert user.imports("acme/tiny").endswith("tiny-MXFP4.gguf")


@pytest.mark.parametrize(
    ("architecture", "kind", "named"),
    [
        ("clip", "mmproj", "projector"),
        ("llama", "adapter", "LoRA adapter"),
        ("eagle3", "model", "drafts tokens"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(architecture, kind, named, user, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "file.gguf", architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert named in user.error("import", tmp_path / "file.gguf")


@pytest.mark.parametrize("beside_base", [False, True])
def test_an_adapter_is_refused_by_name(beside_base, user, hub, tmp_path):
    hub.files = (hub.files if beside_base else {}) | {
        "adapter_config.json": b"{}",
        "adapter_model.safetensors": b"",
    }
    (tmp_path / "tuned").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "tuned" / name).write_bytes(content)
    for model in ("acme/tiny", tmp_path / "tuned"):
        assert "PEFT adapter" in user.error("import", model)
    assert hub.served == {}


def test_broken_connections_cost_no_byte_twice(user, hub):
    hub.break_every = 1_000_000
    user.imports("acme/tiny")
    assert hub.served[WEIGHTS] == len(hub.files[WEIGHTS]) > 3 * hub.break_every


@pytest.mark.parametrize("trouble", [None, "no ranges", "spoiled"])
def test_a_later_run_goes_on_where_one_gave_up(trouble, user, hub):
    hub.allowance = 700_000
    assert "run again to go on from byte 700000" in user.error("import", "acme/tiny", status=1)
    assert unfinished(user) == [700_000]
    hub.allowance = None
    hub.honour_ranges = trouble != "no ranges"
    if trouble == "spoiled":
        next(user.hub_cache.rglob("*.incomplete")).write_bytes(bytes(700_000))
    user.imports("acme/tiny")
    size = len(hub.files[WEIGHTS])
    assert hub.served[WEIGHTS] == {None: size, "no ranges": size + 700_000, "spoiled": 2 * size}[trouble]
    assert unfinished(user) == []


@pytest.mark.parametrize("before", [0, 1, 2, 3])
@pytest.mark.parametrize("headers", [{"Retry-After": 2}, {"RateLimit": '"resolvers";r=0;t=2'}])
def test_a_rate_limit_is_waited_out_at_each_step(before, headers, user, hub):
    del user.env["MILLRACE_OUTAGE_S"]
    hub.refusals = [None] * before + [(429, headers)]
    user.imports("acme/tiny")
    assert hub.times[before + 1] - hub.times[before] >= 2


def test_an_outage_of_a_minute_is_ridden_out(user, hub):
    del user.env["MILLRACE_OUTAGE_S"]
    hub.allowance = 700_000
    threading.Timer(61, setattr, [hub, "allowance", None]).start()
    user.imports("acme/tiny")
    assert hub.served[WEIGHTS] == len(hub.files[WEIGHTS])
    assert all(re.fullmatch(r"bytes=700000-\d+", asked) for asked in hub.ranges[1:]) and len(hub.ranges) < 40


def test_a_very_large_file_is_asked_for_in_ranges(user, hub):
    hub.claimed_bytes = 2**30 + 1000
    user.error("import", "acme/tiny", status=1)
    assert hub.ranges[0] == f"bytes=0-{2**30 - 1}"


def test_a_quantized_file_is_not_widened(user, hub):
    hub.files = {"tiny-Q4_K_M.gguf": checkpoints.gguf("gpt2", "q4_0").read_bytes()}
    assert "tiny-Q4_K_M.gguf" in user.error("import", "acme/tiny", "--quantize", "f16")
    assert hub.served == {}
    hub.files["tiny-F16.gguf"] = checkpoints.gguf("gpt2", "f16").read_bytes()
    assert user.imports("acme/tiny", "--quantize", "f16").endswith("tiny-F16.gguf")


def test_a_corrupt_download_is_not_kept(user, hub):
    hub.corrupt = True
    assert "model.safetensors arrived corrupt" in user.error("import", "acme/tiny", status=1)
    assert unfinished(user) == list(user.hub_cache.rglob(WEIGHTS)) == []


def test_a_download_that_cannot_be_written_is_not_kept(user, hub):
    assert "cannot write" in user.error("import", "acme/tiny", status=1, file_limit=500_000)
    assert unfinished(user) == list(user.hub_cache.rglob(WEIGHTS)) == []


def test_concurrent_runs_download_once(user, hub):
    runs = [user.start("import", "acme/tiny") for _ in range(3)]
    assert len({run.communicate(timeout=120)[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert hub.served == {WEIGHTS: len(hub.files[WEIGHTS])}


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(user, hub):
    hub.files["config.json"] = b'{"model_type": "t5"}'
    assert "not for 't5', so this model needs a GGUF" in user.error("import", "acme/tiny")
    assert hub.served == {}


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        (":q4_k_m", "t.Q4_K_M.gguf"),
        ("", "t.Q4_K_M.gguf"),
        (":F16", "all/tiny-f16.gguf"),
        (":Q4_K", "tiny-Q4_K.gguf"),
    ],
)
def test_a_variant_picks_one_gguf(typed, chosen, user, hub):
    data = checkpoints.gguf("gpt2", "q4_0").read_bytes()
    hub.files = dict.fromkeys(
        ["t.Q4_K_M.gguf", "t-UD-Q4_K_M.gguf", "tiny-Q4_K.gguf", "BF16.gguf", "all/tiny-f16.gguf"], data
    )
    assert user.imports("acme/tiny" + typed).endswith(chosen)
    assert list(hub.served) == [chosen]
    assert "has no Q2_K file; name one of: t.Q4_K_M.gguf" in user.error("import", "acme/tiny:Q2_K")


def test_a_split_variant_is_downloaded_whole(user, hub, pieces):
    hub.files = {f"F32/{path.name}": path.read_bytes() for path in pieces} | {"tiny-Q8_0.gguf": b"unused"}
    assert user.json("import", "acme/tiny:F32")["layers"] == 4
    assert list(hub.served) == list(hub.files)[:3]


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_planning_by_name_downloads_no_weights(kind, user, hub, whole, tmp_path):
    hub.files = files_of("llama") if kind == "safetensors" else {"tiny.gguf": whole.read_bytes()}
    cluster = tmp_path / "cluster.toml"
    cluster.write_text(
        'version = 1\n[network]\nbandwidth = "1Gbit/s"\nlatency = "1ms"\n'
        '[[machines]]\nname = "a"\ndevice = "T4"\n'
    )
    plan = user.json("plan", cluster, "--model", "acme/tiny", "--time-limit", "1s")
    assert plan["nodes"][0]["layers"] == [0, 4]
    assert sum(hub.served.values()) < whole.stat().st_size / 2
