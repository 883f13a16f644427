"""Strangers get nothing, and nothing secret can be read off a link, a log or a process list."""

import contextlib
import socket
import struct
import threading
from pathlib import Path

from tests.serving.cluster import wait_until
from tests.serving.streams import Stream


class Tap:
    """Relays connections to a port of ours, and keeps every byte that passes either way."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.target = (host, int(port))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.captures = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            for _ in range(100):
                near, far = self.listener.accept()[0], socket.create_connection(self.target)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink):
        capture = bytearray()
        self.captures.append(capture)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                capture += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def saw(self, needle):
        return any(needle in capture for capture in self.captures)


def test_a_wrong_token_gets_nothing_and_disturbs_nothing(cluster, quick_model):
    cluster.serve(quick_model, "--workers", 1, "--threads", 1)
    expected = Stream(cluster, "The mill", 200).result()
    events = cluster.describe()["events"]
    tap = Tap(cluster.address)

    stream = Stream(cluster, "The mill", 200)
    stranger = cluster.worker("stranger", "--join", tap.address, token="not the token of this cluster")
    for address in (cluster.address, cluster.nodes()["local-0"]["address"]):
        host, port = address.rsplit(":", 1)
        with socket.create_connection((host, int(port))) as mistaken:
            mistaken.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert stranger.wait() == 2
    assert "wrong token" in stranger.log
    assert min(map(len, tap.captures)) < 16  # All that came back is a TLS alert.
    assert not any(path.is_file() for path in cluster.home("stranger").rglob("*"))
    assert stream.result() == expected
    assert cluster.describe()["events"] == events


def test_a_capture_shows_no_prompt_token_or_weight(cluster, quick_model):
    cluster.serve(quick_model)
    tap = Tap(cluster.address)
    cluster.worker("tapped", "--join", tap.address)
    tokens = [31373, 995, 11, 428, 318, 257, 3200]
    assert cluster.complete(tokens, 4)

    weights = quick_model.read_bytes()
    assert sum(map(len, tap.captures)) > 0.9 * len(weights)
    assert not tap.saw(struct.pack("<3i", *tokens[:3]))
    assert not tap.saw(b"tapped")
    assert not any(tap.saw(weights[at : at + 32]) for at in range(10_000_000, len(weights), 10_000_000))


def test_a_made_token_stays_out_of_logs_and_arguments(cluster, quick_model):
    coordinator = cluster.serve(quick_model, "--workers", 1, "--threads", 1, token="")
    cluster.complete("The password of the mill is", 4)
    file = cluster.home("coordinator") / "state" / "token"
    token = file.read_text().strip()
    assert file.stat().st_mode & 0o077 == 0
    assert token not in coordinator.log + str(cluster.describe())
    assert "password" not in coordinator.log

    [worker] = coordinator.children()
    assert token not in Path(f"/proc/{worker}/cmdline").read_text()
    assert cluster.interrupt() == 0
    wait_until(lambda: not Path(f"/proc/{worker}").exists(), "the local worker to end")
