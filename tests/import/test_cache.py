import json
import os
import time
from pathlib import Path

import checkpoints


def names(listing):
    return [entry["name"].split("-")[0] for entry in listing["entries"]]


def test_an_import_is_reused_until_its_source_changes(user, copy_of):
    folder = copy_of("qwen2")
    first = Path(user.imports(folder))
    written = first.stat().st_mtime_ns
    assert user.imports(f"{folder}/") == user.imports(folder / "model.safetensors") == str(first)
    assert first.stat().st_mtime_ns == written

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 100}))
    second = user.json("import", folder)
    assert second["context"] == 100
    assert user.cached_files() == [Path(second["path"])]


def test_files_that_are_not_read_leave_an_import_in_place(user, copy_of):
    folder = copy_of("qwen2")
    unread = [folder / name for name in ("vocab.json", "merges.txt", "tokenizer.model")]
    for path in unread:
        path.unlink(missing_ok=True)
    first = user.imports(folder)
    for path in unread:
        path.write_text("{}")
    assert user.imports(folder) == first


def test_a_damaged_import_is_made_again(user):
    path = Path(user.imports(checkpoints.checkpoint("gpt2")))
    sound = path.read_bytes()
    path.write_bytes(sound[:-1000])
    assert Path(user.imports(checkpoints.checkpoint("gpt2"))).read_bytes() == sound


def test_concurrent_imports_share_one_file(user):
    runs = [user.start("import", checkpoints.checkpoint("qwen3moe")) for _ in range(4)]
    printed = {run.communicate(timeout=120)[0].strip() for run in runs}
    assert [run.returncode for run in runs] == [0] * 4
    assert [str(path) for path in user.cached_files()] == list(printed)


def test_a_write_that_fails_leaves_nothing(user):
    assert "cannot write" in user.error(
        "import", checkpoints.checkpoint("gpt2"), status=1, file_limit=500_000
    )
    assert user.cached_files() == []


def test_listing_and_pruning(user):
    assert user.output("cache") == "The cache is empty.\n"
    paths = [Path(user.imports(checkpoints.checkpoint(name))) for name in ("gpt2", "llama", "qwen2")]
    part = user.home / "cache" / "parts" / ("0" * 64 + ".gguf")
    part.parent.mkdir()
    part.write_bytes(b"x" * 100)
    assert user.json("cache")["bytes"] == sum(path.stat().st_size for path in [*paths, part])
    assert paths[0].name in user.output("cache", "list")

    os.utime(paths[0], (time.time() - 40 * 86400,) * 2)
    os.utime(paths[1], (time.time() - 10 * 86400,) * 2)
    assert names(user.json("cache", "prune", "--older-than", "7d", "--dry-run")) == ["gpt2", "llama"]
    assert names(user.json("cache", "prune")) == ["gpt2"]
    assert "nothing in the cache has 'gpt2'" in user.error("cache", "prune", "gpt2", "llama")
    assert names(user.json("cache", "prune", "LLAMA")) == ["llama"]
    assert user.json("cache", "prune", "--parts")["bytes"] == 100
    assert user.cached_files() == [paths[2]]
    user.output("cache", "prune", "--all")
    assert user.cached_files() == []
