"""/v1/files and /v1/batches, driven by OpenAI's SDK."""

import contextlib
import json
import sqlite3
import stat
import subprocess

import openai
import pytest

from tests.api.scripted import HELLO, MODEL, Scripted
from tests.serving import network
from tests.serving.cluster import Process, wait_until

CHAT = "/v1/chat/completions"


def line(number, **changes):
    return {
        "custom_id": f"r{number}",
        "method": "POST",
        "url": CHAT,
        "body": {"model": MODEL, "messages": HELLO},
    } | changes


def jsonl(lines):
    return "".join(json.dumps(one) + "\n" for one in lines)


def submit(client, content):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata={"k": "v"}
    )


def ended(client, batch):
    return wait_until(
        lambda: (now := client.batches.retrieve(batch.id)).status != "in_progress" and now, "the batch"
    )


def results(client, file_id):
    return [json.loads(row) for row in client.files.content(file_id).text.splitlines()]


@pytest.fixture
def own(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("ann key-of-ann\nbob key-of-bob\n")
    with Scripted(batches=tmp_path / "batches.sqlite", api_keys=keys, api_key="key-of-the-owner") as server:
        server.ann, server.bob = (
            server.openai.with_options(api_key=f"key-of-{name}") for name in ("ann", "bob")
        )
        yield server


def test_a_batch_from_upload_to_results(own, tmp_path):
    bad = line(3, body={"model": MODEL, "messages": HELLO, "temperature": -1})
    content = jsonl([line(1), line(2, body={"messages": HELLO}), bad]).encode()
    batch = ended(own.ann, submit(own.ann, content))
    assert (batch.status, batch.metadata) == ("completed", {"k": "v"})
    assert (batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed) == (
        3,
        2,
        1,
    )
    good = results(own.ann, batch.output_file_id)
    assert [row["custom_id"] for row in good] == ["r1", "r2"]
    assert good[0]["response"]["body"]["choices"][0]["message"]["content"] == "Hello there."
    [failed] = results(own.ann, batch.error_file_id)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("r3", 400)
    assert {(seen["user"], seen["is_batch"]) for seen in own.seen()["generations"]} == {("ann", True)}

    assert own.ann.files.content(batch.input_file_id).content == content
    assert [file.purpose for file in own.ann.files.list(limit=1)] == ["batch_output", "batch_output", "batch"]
    assert own.ann.files.delete(batch.input_file_id).deleted
    assert len(own.ann.files.list(purpose="batch").data) == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("batches.*")} == {0o600}
    assert batch.usage.total_tokens == sum(row["response"]["body"]["usage"]["total_tokens"] for row in good)
    [used] = own.http.get("/cluster", headers={"x-api-key": "key-of-ann"}).json()["keys"]
    assert (used["name"], used["requests"]) == ("ann", 2)
    assert used["batch_tokens"] == batch.usage.total_tokens


def test_files_and_batches_belong_to_their_key(own):
    batch = ended(own.ann, submit(own.ann, jsonl([line(1)]).encode()))
    assert not own.bob.batches.list().data and not own.bob.files.list().data
    for attempt in (
        lambda: own.bob.batches.retrieve(batch.id),
        lambda: own.bob.batches.cancel(batch.id),
        lambda: own.bob.files.content(batch.output_file_id),
        lambda: own.bob.files.delete(batch.input_file_id),
        lambda: own.bob.batches.create(
            input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
        ),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()


def test_only_an_admin_changes_the_models(own):
    for key, status in [("key-of-ann", 403), ("key-of-the-owner", 400)]:
        assert (
            own.http.post("/models/add", json={"model": "x"}, headers={"x-api-key": key}).status_code
            == status
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(own, encoding):
    content = (jsonl([line(1), line("é")]) + "\n").replace("\n", "\r\n").encode(encoding)
    batch = ended(own.ann, submit(own.ann, content))
    assert [row["custom_id"] for row in results(own.ann, batch.output_file_id)] == ["r1", "ré"]


def test_each_bad_line_is_named_and_nothing_runs(own):
    lines = [
        line(1),
        line(1),
        line(3, url="/v1/completions"),
        line(4, body={"model": "other"}),
        line(5, body={"stream": True}),
    ]
    batch = submit(own.ann, (jsonl(lines) + "{nope\n").encode())
    assert batch.status == "failed" and not own.seen()["generations"]
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (2, "duplicate_custom_id"),
        (3, "mismatched_endpoint"),
        (4, "model_not_found"),
        (5, "invalid_value"),
        (6, "invalid_json_line"),
    ]
    assert submit(own.ann, b"\n").errors.data[0].code == "empty_file"


def test_cancelling_stops_the_lines_and_accounts_for_each(own):
    own.script(paused=True, step_us=10_000)
    batch = submit(own.ann, jsonl(map(line, range(300))).encode())
    wait_until(lambda: own.seen()["running"] == 256, "a window of lines")
    batch = own.ann.batches.cancel(batch.id)
    assert {row["error"]["code"] for row in results(own.ann, batch.error_file_id)} == {"batch_cancelled"}
    wait_until(lambda: own.seen()["running"] == 0, "the lines to stop")


def test_a_batch_waits_out_a_cluster_that_is_down(own):
    own.script(ready=False, fail_after=0)
    batch = submit(own.ann, jsonl([line(1)]).encode())
    assert own.ann.batches.retrieve(batch.id).status == "in_progress"
    own.script()
    assert ended(own.ann, batch).request_counts.completed == 1


def test_an_upload_may_be_larger_than_a_request(own):
    content = b"x" * 9_000_000
    assert own.ann.files.content(own.ann.files.create(file=content, purpose="batch").id).content == content
    assert (
        own.http.post("/v1/batches", content=content, headers={"x-api-key": "key-of-ann"}).status_code == 413
    )


def test_two_servers_share_a_store_and_nothing_in_it(own, tmp_path):
    file = own.openai.files.create(file=b"private", purpose="batch")
    with Scripted(batches=tmp_path / "batches.sqlite") as keyless:
        assert not keyless.openai.files.list().data
        assert ended(keyless.openai, submit(keyless.openai, jsonl([line(1)]).encode())).status == "completed"
        assert [one.id for one in own.openai.files.list()] == [file.id] and not own.seen()["generations"]


def test_a_deleted_file_gives_its_room_back_and_a_download_is_streamed(own, tmp_path):
    file = own.ann.files.create(file=b"x" * 40_000_000, purpose="batch")
    server = Process(own.process, None)
    before = server.memory_bytes()
    request = f"GET /v1/files/{file.id}/content HTTP/1.1\r\nx-api-key: key-of-ann\r\n\r\n".encode()
    with contextlib.ExitStack() as readers:
        for _ in range(8):
            assert readers.enter_context(own.connect(request)).recv(12) == b"HTTP/1.1 200"
        assert server.memory_bytes() - before < 40_000_000
    own.ann.files.delete(file.id)
    wait_until(lambda: (tmp_path / "batches.sqlite").stat().st_size < 1_000_000, "the file to shrink")


def test_files_can_be_deleted_page_by_page(own):
    for _ in range(7):
        own.ann.files.create(file=b"x", purpose="batch")
    assert sum(own.ann.files.delete(file.id).deleted for file in own.ann.files.list(limit=2)) == 7


def test_a_file_expires(tmp_path):
    store = tmp_path / "batches.sqlite"
    with Scripted(batches=store) as server:
        kept = server.openai.files.create(file=b"x", purpose="batch")
        file = server.openai.files.create(
            file=b"x", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
        )
        assert (kept.expires_at, file.expires_at) == (None, file.created_at + 3600)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE objects SET expires = expires - 3601 WHERE expires > 0")  # An hour passes.
    with Scripted(batches=store) as server:
        wait_until(lambda: [one.id for one in server.openai.files.list()] == [kept.id], "the file to go")


def test_a_full_disk_leaves_a_way_out(tmp_path):
    if not network.available():
        pytest.skip("mounting a small disk needs root")
    on_small_disk = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs -o size=12m none "$0" && exec "$@"',
        tmp_path,
    ]
    with Scripted(batches=tmp_path / "batches.sqlite", prefix=on_small_disk) as server:
        client = server.openai
        server.script(reply="word " * 500)
        old = client.files.create(file=b"x" * 1_000_000, purpose="batch")
        batch = submit(client, jsonl(map(line, range(4000))).encode())
        stuck = wait_until(
            lambda: (now := client.batches.retrieve(batch.id)).errors and now, "the disk to fill"
        )
        assert stuck.status == "in_progress" and "full" in stuck.errors.data[0].message
        assert client.files.delete(old.id).deleted
        client.batches.cancel(batch.id)
        batch = wait_until(
            lambda: (now := client.batches.retrieve(batch.id)).output_file_id and now, "its results"
        )
        assert len(results(client, batch.output_file_id)) >= stuck.request_counts.completed > 0


def test_every_line_is_answered_once_through_three_kills(tmp_path):
    batch = None
    for goal in (300, 800, 1400, 2000):
        server = Scripted(batches=tmp_path / "batches.sqlite")
        server.script(step_us=20_000)
        batch = batch or submit(server.openai, jsonl(map(line, range(2000))).encode())
        batch = wait_until(
            lambda s=server, b=batch, g=goal: (
                (now := s.openai.batches.retrieve(b.id)).request_counts.completed >= g and now
            ),
            "progress",
        )
        if goal < 2000:
            server.process.kill()
            server.process.communicate()
    with server:
        assert [row["custom_id"] for row in results(server.openai, batch.output_file_id)] == [
            f"r{i}" for i in range(2000)
        ]


def test_the_batch_command(own, millrace, tmp_path):
    def run(content):
        (tmp_path / "in.jsonl").write_text(content)
        command = [
            millrace,
            "batch",
            tmp_path / "in.jsonl",
            "--url",
            own.url,
            "--api-key",
            "key-of-bob",
            "-o",
            tmp_path / "out.jsonl",
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    refused = run(jsonl([line(1), line(1)]))
    assert (
        refused.returncode == 2
        and "in.jsonl, line 2" in refused.stderr
        and not (tmp_path / "out.jsonl").exists()
    )
    assert run(jsonl(map(line, range(5)))).returncode == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 5

    (tmp_path / "out.jsonl").unlink()
    (tmp_path / "out.jsonl").symlink_to("elsewhere.jsonl")
    assert run(jsonl([line(1)])).returncode == 0
    assert (tmp_path / "out.jsonl").is_symlink() and "r1" in (tmp_path / "elsewhere.jsonl").read_text()
    (tmp_path / "out.jsonl").unlink()
    (tmp_path / "out.jsonl").symlink_to("/dev/stdout")
    assert "r2" in run(jsonl([line(2)])).stdout
