"""Makes requests for every route by spoiling good ones, and judges the answers."""

import copy
import http.client
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tests.serving.good_requests import BODIES, WITHOUT_BODIES

JUNK: list[Any] = [None, True, False, 0, 1, -1, 3, 0.5, 2**31, -(2**63), 2**64, 1e308]
JUNK += ["", " ", "a", "\0", "é🙂", "\ud800", "%s{}", "(", "#", "{", "x" * 300, "<|im_end|>", "<tool_call>"]
JUNK += ["null", "none", "required", "assistant", "object", "array"]
JUNK += [[], [None], [[]], [""], [0], [{}], {}, {"": ""}, {"type": None}]
METHODS = ["GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS", "PATCH"]
PATH_ENDS = [
    "/",
    "//",
    "/..",
    "/%",
    "/%ff",
    "/%00",
    "/x/y/z",
    "?",
    "?model=%ff",
    "?limit=nan",
    "?limit=1e99",
    "?after=%00",
    "?order=up",
    "?purpose=%c0",
]
HEADERS = [
    "Content-Type",
    "Authorization",
    "x-api-key",
    "Origin",
    "Content-Encoding",
    "Accept",
    "Sec-Fetch-Site",
    "Host",
]
HEADER_VALUES = [
    "",
    "a",
    "Basic =",
    "Bearer",
    "gzip",
    "multipart/form-data",
    'multipart/form-data; boundary="',
    "\xff",
    "[",
]


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container within `value`, with each of its keys or indexes."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


KNOWN = [(key, holder[key]) for holder, key in places([body for _, body in BODIES])]


def spoil_json(chance: random.Random, good: Any) -> Any:
    root = [copy.deepcopy(good)]
    for _ in range(chance.choice([0, 1, 1, 1, 2, 3, 6])):
        holder, key = chance.choice(list(places(root)))
        other_key, other = copy.deepcopy(chance.choice(KNOWN))
        match chance.randrange(6):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[str(other_key)] = other
            case 2:
                holder[key] = chance.choice([other, [holder[key]] * 2, json.dumps(holder[key])])
            case _:
                holder[key] = copy.deepcopy(chance.choice(JUNK))
    return root[0]


def spoil_bytes(chance: random.Random, data: bytes) -> bytes:
    start = chance.randrange(len(data) + 1)
    end = chance.choice([start, start + 1, start + 9, len(data)])
    return (
        data[:start]
        + chance.choice([b"", b"\xff", b"\0", b'"', b"\\", b"\r\n", b"--", b"[" * 99])
        + data[end:]
    )


def as_form(content: bytes) -> bytes:
    parts = [
        (b'"purpose"', b"batch"),
        (b'"expires_after[anchor]"', b"created_at"),
        (b'"expires_after[seconds]"', b"3600"),
    ]
    parts.append((b'"file"; filename="in.jsonl"', content))
    return (
        b"".join(b"--cut\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n" % part for part in parts)
        + b"--cut--\r\n"
    )


@dataclass
class Request:
    route: str  # Before it was spoiled.
    method: str
    path: str
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class Sweep:
    """Sends seeded requests to the server at `address`, one at a time."""

    def __init__(self, address: str, seed: int) -> None:
        self.chance = random.Random(seed)
        self.connection = http.client.HTTPConnection(address, timeout=60)
        self.latest = {"file": "file-none", "batch": "batch_none"}
        self.answers: Counter[tuple[str, int]] = Counter()  # By route and status.

    def make(self) -> Request:
        chance = self.chance
        if chance.random() < 0.8:
            path, good = chance.choice(BODIES)
            request = Request(f"POST {path}", "POST", path, json.dumps(spoil_json(chance, good)).encode())
            if path == "/v1/files":
                request.body, request.headers = (
                    as_form(request.body),
                    {"Content-Type": "multipart/form-data; boundary=cut"},
                )
            if chance.random() < 0.15:
                request.body = spoil_bytes(chance, request.body)
        else:
            method, path = chance.choice(WITHOUT_BODIES)
            request = Request(f"{method} {path}", method, path)
        odds = 0.03 if request.body else 0.3
        if chance.random() < odds:
            request.method = chance.choice(METHODS)
        if chance.random() < odds:
            request.path += chance.choice(PATH_ENDS)
        if chance.random() < odds:
            request.headers[chance.choice(HEADERS)] = chance.choice(HEADER_VALUES)
        request.path = request.path.replace("FILE", self.latest["file"]).replace(
            "BATCH", self.latest["batch"]
        )
        request.body = request.body.replace(b"FILE", self.latest["file"].encode())
        return request

    def send_one(self) -> None:
        """Raises if the server fails, hangs up, hangs or refuses without a message."""
        request = self.make()
        try:
            self.connection.request(request.method, request.path, request.body, request.headers)
            response = self.connection.getresponse()
            text = response.read().decode(errors="strict" if "/content" not in request.path else "replace")
            assert response.status < 500 and '"server_error"' not in text and '"api_error"' not in text, text
            reply = json.loads(text) if text and "json" in response.headers["Content-Type"] else {}
            assert response.status == 200 or request.method == "HEAD" or reply["error"]["message"], text
        except Exception as failure:
            failure.add_note(repr(request))
            raise
        self.answers[request.route, response.status] += 1
        if request.method == "POST" and reply.get("object") in self.latest:
            self.latest[reply["object"]] = reply["id"]
