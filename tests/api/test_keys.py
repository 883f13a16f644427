"""Who may ask, and what each of them can see."""

import os
import signal
import subprocess
import sys

import pytest

from tests.api.scripted import HELLO, Scripted, gguf
from tests.serving.cluster import Cluster, wait_until


def test_keys_and_salts_have_caches_of_their_own(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text(
        "# The team\nlaptop\u00a0one\n\nbuilder  two # For CI\n", encoding="utf-8-sig", newline="\r\n"
    )
    with Scripted(api_keys=path) as server:

        def group(headers, **more):
            assert (
                server.http.post("/v1/messages", json={"messages": HELLO} | more, headers=headers).status_code
                == 200
            )
            return server.seen()["generations"][0]["cache_group"]

        one = {"x-api-key": "one"}
        assert group(one) == group({"Authorization": "Bearer one"})
        assert (
            len(
                {
                    group(one),
                    group({"x-api-key": "two"}),
                    group(one, cache_salt="a"),
                    group(one, cache_salt="b"),
                }
            )
            == 4
        )
        assert group(one, cache_prompt=False) is None
        assert server.http.post("/v1/messages", json={}, headers={"x-api-key": "laptop"}).status_code == 401


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a one\nlonely\n", "line 2"), ("a one\nb one\n", "same as on line 1"), ("#\n", "no key")],
)
def test_a_bad_file_of_keys(tmp_path, text, cause):
    (tmp_path / "keys.txt").write_text(text)
    with pytest.raises(ValueError, match=f"keys.txt.*{cause}"):
        Scripted(api_keys=tmp_path / "keys.txt")


def test_a_key_that_is_taken_out_of_the_file_stops_working(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text("ann one\nbob two\n")
    with Scripted(api_keys=path) as server:

        def statuses():
            keys = ("one", "two", "three")
            return [server.http.get("/v1/models", headers={"x-api-key": key}).status_code for key in keys]

        assert statuses() == [200, 200, 401]
        path.write_text("ann one\ncat three\n")
        wait_until(lambda: statuses() == [200, 401, 200], "the new keys")
        path.write_text("# Nobody\n")
        wait_until(lambda: statuses() == [401, 401, 401], "the last key to go")


def test_sighup_reads_the_keys_again(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text("ann one\n")
    with Cluster(tmp_path) as cluster:
        coordinator = cluster.serve(gguf("qwen3"), "--api-keys", path)
        coordinator.signal(signal.SIGHUP)
        wait_until(lambda: "read the keys" in coordinator.log, "the keys to be read")
        assert cluster.open("/v1/models").status == 401


def test_a_key_sees_only_its_own_use(tmp_path):
    (tmp_path / "keys.txt").write_text("ann one\nbob two\nroot three\n")
    with Scripted(api_keys=tmp_path / "keys.txt", admins=["root"]) as server:
        assert server.http.post(
            "/v1/messages", json={"messages": HELLO}, headers={"x-api-key": "one"}
        ).is_success
        for path in ("/cluster", "/metrics"):
            pages = [
                server.http.get(path, headers={"x-api-key": key}).text for key in ("one", "two", "three")
            ]
            assert ['"ann"' in page for page in pages] == [True, False, True]


ANOTHER_USER = """
import http.client, os, sys
address, method, path = sys.argv[1:]
"".encode("idna")  # Python's own files may be closed to the other user.
os.setuid(65534)
connection = http.client.HTTPConnection(address)
connection.request(method, path, '{"model": "x", "prompt": "a"}' if method == "POST" else None)
print(connection.getresponse().status)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")
def test_without_keys_another_user_of_the_machine_reaches_nothing_of_the_owners(tmp_path):
    with Scripted(batches=tmp_path / "batches.sqlite", aliases=["x"]) as server:

        def status(method, path):
            address = server.url.removeprefix("http://")
            return int(subprocess.check_output([sys.executable, "-c", ANOTHER_USER, address, method, path]))

        file = server.openai.files.create(file=b"private", purpose="batch")
        assert (
            status("GET", f"/v1/files/{file.id}/content") == status("DELETE", f"/v1/files/{file.id}") == 404
        )
        assert status("POST", "/models/add") == 403
        assert status("POST", "/v1/completions") == 200
