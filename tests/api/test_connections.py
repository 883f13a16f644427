"""Keys, TLS, limits, and clients that are slow or leave."""

import base64
import socket
import ssl
import subprocess
import time
from urllib.parse import urlsplit

import httpx
import pytest

from tests.api.scripted import HELLO, ROOT, Scripted, chunks, raw_post, read_all

KEY = "correct horse: battery"
ENDLESS = {"stream": True, "ignore_eos": True, "max_tokens": 10**8}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


def test_the_key_guards_every_route_but_health():
    with Scripted(api_key=KEY) as server:
        assert server.http.get("/health").status_code == 200
        for path in ["/", "/v1/models", "/cluster", "/cluster.toml", "/metrics"]:
            for wrong in [
                {},
                {"Authorization": "Bearer correct"},
                {"Authorization": KEY},
                basic(KEY + "x"),
                basic(""),
            ]:
                assert server.http.get(path, headers=wrong).status_code == 401
            for right in [{"Authorization": f"bearer {KEY}"}, basic(KEY)]:
                assert server.http.get(path, headers=right).status_code == 200
        assert server.chat().json()["error"]["code"] == "invalid_api_key"
        assert server.seen()["generations"] == []
        # A browser adds a remembered password to another site's requests too.
        assert (
            server.http.get("/cluster", headers=basic(KEY) | {"Sec-Fetch-Site": "cross-site"}).status_code
            == 403
        )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_other_sites_cannot_use_a_server_without_a_key(server, headers, status):
    assert server.http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers).status_code == status


def test_a_server_that_cannot_start_says_why(server, tmp_path):
    with pytest.raises(ValueError, match="--allow-unauthenticated"):
        Scripted(host="0.0.0.0")
    with pytest.raises(ValueError, match="already in use"):
        Scripted(port=urlsplit(server.url).port)
    with pytest.raises(ValueError, match=r"absent\.pem"):
        Scripted(tls_certificate=tmp_path / "absent.pem", tls_key=tmp_path / "absent.pem")


def test_tls(tmp_path, millrace):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = ROOT / "build" / "env" / "bin" / "openssl"
    subprocess.run([openssl, *make, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with Scripted(tls_certificate=certificate, tls_key=key) as server:
        assert b"HTTP" not in read_all(server.connect(HEALTH[:5]))
        server.http = httpx.Client(
            base_url=server.url, verify=ssl.create_default_context(cafile=certificate), trust_env=False
        )
        assert len(chunks(server.complete(stream=True, ignore_eos=True, max_tokens=2000))) == 2000
        chat = [millrace, "chat", "--url", server.url, "Hi"]
        assert subprocess.check_output([*chat, "--ca-file", certificate], text=True) == "Hello there.\n"
        assert "certificate" in subprocess.run(chat, capture_output=True, text=True).stderr


def test_health_follows_the_cluster(server):
    server.script(ready=False)
    response = server.http.get("/health")
    assert (response.status_code, response.json()["detail"]) == (503, "layers are missing")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /nothing HTTP/1.1\r\n\r\n", 404),
        (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405),
        (b"\x16\x03\x01 hello\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 40_000, 431),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffff\r\n", 413),
        (b"GET /health?probe=1 HTTP/1.0\r\n\r\n", 200),
    ],
    ids=range(7),
)
def test_odd_http_gets_a_true_status(server, request_bytes, status):
    assert read_all(server.connect(request_bytes)).startswith(b"HTTP/1.1 %d " % status)


def test_a_client_that_sends_all_of_a_huge_body_still_reads_its_413(server):
    assert server.complete(prompt="x" * 9_000_000).status_code == 413


def test_chunked_pipelined_and_continued_requests(server):
    assert server.http.post("/v1/completions", content=iter([b'{"prompt"', b': "Hi"}'])).status_code == 200
    assert (
        read_all(server.connect(raw_post() + raw_post(stream=True) + HEALTH)).count(b"HTTP/1.1 200 OK") == 3
    )
    head, body = raw_post().split(b"\r\n\r\n")
    connection = server.connect(head + b"\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body)
    assert b"Hello there." in read_all(connection)


def test_a_full_queue_is_429_and_leaves_no_choice_behind(server):
    server.script(capacity=2)
    response = server.chat(n=3, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert server.seen()["running"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_waiting_cancels_every_choice(server, stream):
    server.script(paused=True, step_us=1000)
    with server.connect(raw_post(n=3, stream=stream)):
        server.wait_for_running(3)
    server.wait_for_running(0)


def test_a_client_that_never_reads_is_cut_off(server):
    server.script(context=2 * 10**8)
    before = server.seen()["cancelled"]
    with server.connect(raw_post(**ENDLESS)) as connection:
        connection.recv(1)
        server.wait_for_running(0)
        assert server.seen()["cancelled"] == before + 1
        assert b"[DONE]" not in read_all(connection)


def test_health_answers_past_the_limit_on_connections():
    with Scripted(connections=4) as server:
        server.script(paused=True, step_us=1000)
        held = [server.connect(raw_post()) for _ in range(4)]
        server.wait_for_running(4)
        assert server.complete().json()["error"]["code"] == "too_many_connections"
        assert server.http.get("/health").status_code == 200
        held.pop().close()
        held.pop().close()
        held.pop().close()
        server.wait_for_running(1)
        assert server.http.get("/v1/models").status_code == 200
        server.stop()
        assert b"shutting_down" in read_all(held.pop())


def test_unfinished_uploads_are_bounded():
    with Scripted(buffered_body_bytes=1000) as server:
        head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 990\r\nExpect: 100-continue\r\n\r\n"
        stalled = server.connect(head)
        assert b"Continue" in stalled.recv(100)
        assert server.complete().json()["error"]["code"] == "too_many_uploads"
        stalled.shutdown(socket.SHUT_WR)
        assert read_all(stalled) == b""
        assert server.complete().status_code == 200


def test_a_client_that_never_finishes_its_request_is_closed():
    with Scripted(read_timeout_s=0.2) as server:
        assert read_all(server.connect()) == b""


@pytest.mark.parametrize("keep_alive", [True, False])
@pytest.mark.parametrize(
    ("path", "event", "last"),
    [
        ("/v1/completions", b'"keep_alive":true', b"[DONE]"),
        ("/v1/chat/completions", b'"keep_alive":true', b"[DONE]"),
        ("/v1/responses", b"event: response.in_progress", b"response.completed"),
        ("/v1/messages", b"event: ping", b"message_stop"),
    ],
)
def test_a_silent_stream_gets_events_unless_they_are_off(path, event, last, keep_alive):
    body = {"/v1/completions": {}, "/v1/responses": {"input": "Hello"}}.get(path, {"messages": HELLO})
    with Scripted(silence_s=0.05, keep_alive=keep_alive) as server:
        server.script(paused=True, step_us=1000)
        connection = server.connect(raw_post(path, stream=True, **body) + HEALTH)
        server.wait_for_running(1)
        reply = b""
        while keep_alive and reply.count(event) < 3:
            reply += connection.recv(1 << 16)
        time.sleep(0 if keep_alive else 0.3)
        server.script()
        reply += read_all(connection)
        assert (reply.count(event) > 1) == keep_alive and last in reply


def test_nothing_of_a_request_is_logged(monkeypatch):
    monkeypatch.setenv("MILLRACE_LOG", "debug")
    with Scripted() as server:
        server.complete(prompt="private")
        server.http.post("/v1/completions", content=b'{"private')
        schema = {"$ref": "private"}
        assert (
            server.chat(
                response_format={"type": "json_schema", "json_schema": {"schema": schema}}
            ).status_code
            == 400
        )
        assert "private" not in server.stop()
