"""Request data and client helpers for the server tests."""

import base64
import json
import socket
import time
from urllib.parse import urlsplit

from websockets.sync.client import connect

from tests.helpers import encode_wav, synthesize_speech

MARKUP = "<img src=x onerror=window.ran=1>"
UNTRUSTED_NAME = "a b&'{c}%é"
UNTRUSTED_CARD = f"""---
license: mit
---

# Title {MARKUP}

<script>window.ran = 1</script>

[run](javascript:window.ran=1) [local](/health) [web](https://example.org/page) ![a picture](/static/icon.svg) *soft*

| a | b |
| --- | --- |
| 1 | `{MARKUP}` |

```html
{MARKUP}
```
"""
SAMPLES = synthesize_speech("ab ba ca cb ab ba ca cb")
WAV = encode_wav(SAMPLES)


def encode_base64(file):
    return base64.b64encode(file).decode()


def parse_events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n") if event]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def begin_request(address, name, body, length=None):
    """Send `body` as the start of a request of `length` bytes, and return the connection without reading from it."""
    url = urlsplit(address)
    connection = socket.create_connection((url.hostname, url.port), timeout=60)
    header = f"POST /models/{name} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(header.encode() + body)
    return connection


def read_status(connection):
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def connect_websocket(address, name, **options):
    return connect(f"{address.replace('http', 'ws')}/models/{name}", proxy=None, **options)
