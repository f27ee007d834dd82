"""Invalid requests, requests that exceed a limit, and cross-site requests."""

import io
import json
import shutil
import socket

import numpy as np
import pytest
import soundfile
from websockets.exceptions import InvalidStatus

from rnnhub import RnnhubError
from rnnhub.serve import cards, limits
from rnnhub.serve.models import resolve_served_models
from rnnhub.utils.resources import get_bundled_directory
from tests.helpers import run_cli, write_lines
from tests.serve.clients import (
    MARKUP,
    UNTRUSTED_CARD,
    WAV,
    begin_request,
    connect_websocket,
    encode_base64,
    read_status,
)

pytestmark = pytest.mark.xdist_group("serve")


def encode_silence(seconds, rate=8000, channels=1):
    soundfile.write(file := io.BytesIO(), np.zeros((int(seconds * rate), channels), "int16"), rate, format="FLAC")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "body", "status", "message"),
    [
        ("ner-em", {"inputs": "x"}, 404, "Did you mean 'ner-en'?"),
        ("ner-en", b"Paris", 400, "not JSON"),
        ("ner-en", b"\xff\xfe{", 400, "not JSON"),
        ("ner-en", b"[" * 50_000, 400, "not JSON"),
        ("ner-en", ["x"], 400, "must be a JSON object"),
        ("ner-en", {}, 400, "no inputs"),
        ("ner-en", {"inputs": "x", "params": {}}, 400, "Unknown setting"),
        ("ner-en", {"inputs": ["x", 3]}, 400, "Input 1 must be a text"),
        ("ner-en", {"inputs": "x", "parameters": [1]}, 400, "parameters must be"),
        ("ner-en", {"inputs": "x", "parameters": {"intnt": True}}, 400, "parameters.intent"),
        ("ner-en", {"inputs": "x", "stream": True}, 400, "does not stream"),
        ("lm-en", {"inputs": ["x"], "stream": True}, 400, "one input"),
        ("two-way", b"not a sound", 400, "is not WAV"),
        ("forecast-sunspots", {"inputs": [[1], [1, 2]]}, 400, "must be numbers"),
        ("forecast-sunspots", b"date,v\n" + b"1" * 5000 + b",2", 400, "a cell of more than"),
        ("forecast-sunspots", "v\n1\n2".encode("utf-16"), 400, "Save it as CSV in UTF-8"),
        ("forecast-sunspots", b"t,v\n1,2\n1e999,3", 400, "line 3 has '1e999'"),
        ("ner-en", {"inputs": "x" * 50_001}, 413, "50,001 characters"),
        ("ner-en", {"inputs": [""] * 257}, 413, "257 inputs"),
        ("ner-en", {"inputs": [[]] * 60_000}, 413, "100,000 values"),
        ("ner-en", {"inputs": "x", "parameters": {"ignore_labels": ["x"] * 1000}}, 413, "4,000 characters"),
        ("lm-en", {"inputs": "x", "parameters": {"max_new_tokens": 10**9}}, 413, "limit is 2,048"),
        ("lm-en", {"inputs": "x", "parameters": {"max_new_tokens": 10**400}}, 400, "max_new_tokens"),
        ("lm-en", {"inputs": ["x"] * 3, "parameters": {"num_return_sequences": 16}}, 413, "2,400 tokens"),
        ("translate-de-en", {"inputs": "x", "parameters": {"generate_parameters": {"num_beams": 99}}}, 400, "16"),
        ("translate-de-en", {"inputs": "x" * 2001}, 413, "10,005 characters times beams"),
        ("translate-de-en", {"inputs": "x" * 2001, "num_beams": 1, "output_attentions": True}, 413, "10,005"),
        ("translate-de-en", {"inputs": "x" * 999, "num_return_sequences": 3, "output_attentions": True}, 413, "14,985"),
        ("forecast-sunspots", {"inputs": [1], "parameters": {"steps": 10**6}}, 413, "limit is 20,000"),
        ("forecast-sunspots", b"1\r" * 20_001, 413, "limit is 20,000"),
        ("two-way", encode_silence(121), 413, "121 seconds"),
        ("two-way", encode_silence(0.01, 192_000, 8), 400, "8 channels"),
        ("two-way", encode_silence(0.01) + encode_silence(0.01, 192_000, 8), 400, "8 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_response_is_one_line_naming_cause(http, name, body, status, message):
    response = http.post(f"/models/{name}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert message in (error := response.json()["error"])
    assert "\n" not in error


def test_duration_limit_applies_to_audio_without_declared_length(http):
    flac = bytearray(encode_silence(125))
    flac[22:26] = bytes(4)  # the number of samples, which is optional
    assert "125 seconds" in http.post("/models/two-way", content=bytes(flac)).json()["error"]


def test_oversized_body_is_rejected_before_or_during_upload(address, http):
    with begin_request(address, "ner-en", b"", length=10**10) as connection:
        assert read_status(connection) == 413
    assert http.post("/models/ner-en", content=iter([b" " * 100_000] * 11)).status_code == 413  # no Content-Length


def test_request_cannot_reference_file_url_or_model_directory(post, http, app, tmp_path):
    (audio_path := tmp_path / "sound.wav").write_bytes(WAV)
    table = write_lines(tmp_path / "table.csv", ["level,noise", "20,0", "21,0"])
    series = write_lines(tmp_path / "series.csv", ["Sunspots", 1, 2, 3])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/file"
        for name, path in {"two-way": audio_path, "signals": table, "forecast-sunspots": series}.items():
            assert http.post(f"/models/{name}", content=path.read_bytes()).status_code == 200
            for location in (str(path), url):
                assert http.post(f"/models/{name}", content=location).status_code == 400
                for inputs in (location, [location], {"path": location}, [{"bytes": location}]):
                    assert post(name, inputs).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    directory = get_bundled_directory("model_cards") / "lm-shakespeare"
    assert "Unknown setting" in post("two-way", encode_base64(WAV), language_model=str(directory)).json()["error"]
    assert post(directory, "x").status_code == http.get(f"/models/{directory}").status_code == 404
    assert http.get("/static/%2e%2e/app.py").status_code == 404
    assert str(tmp_path.parent) not in http.get("/models").text + http.get("/openapi.json").text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "models.test", "origin": "https://models.test"}, 200),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),  # a link to the page
        ({"host": "other.test", "origin": "http://other.test"}, 403),  # DNS rebinding
        ({"host": "127.0.0.1.other.test"}, 403),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, 403),
    ],
)
def test_server_rejects_cross_site_requests(http, headers, status):
    assert http.get("/health", headers=headers).status_code == status
    response = http.post("/models/ner-en", json={"inputs": "x"}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_server_rejects_cross_site_websocket(address):
    with pytest.raises(InvalidStatus, match="403"), connect_websocket(address, "two-way", origin="http://other.test"):
        pass


INITIAL_MESSAGE = json.dumps({"parameters": {"sampling_rate": 8000}})


@pytest.mark.parametrize(
    ("name", "messages", "error"),
    [
        ("nothing", [], "Unknown model"),
        ("ner-en", ["{}"], "no live input"),
        ("two-way", [b"ab"], "first message"),
        ("two-way", ["{}"], "sampling_rate is required"),
        ("two-way", [INITIAL_MESSAGE, b"abc"], "whole 16-bit samples"),
        ("two-way", [INITIAL_MESSAGE, bytes(32_002)], "limit of 2 seconds"),
    ],
)
def test_websocket_validates_messages(address, monkeypatch, name, messages, error):
    monkeypatch.setattr("rnnhub.tasks.speech.handler.MAX_SECONDS", 2)
    with connect_websocket(address, name) as connection:
        for message in messages:
            connection.send(message)
        assert error in json.loads(connection.recv())["error"]


def test_idle_websocket_times_out(address, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_TIMEOUT_SECONDS", 0.05)
    with connect_websocket(address, "two-way") as connection:
        assert "may last" in json.loads(connection.recv())["error"]


def test_parse_card_keeps_only_web_links_and_no_html_or_images():
    def flatten_nodes(nodes):
        return [
            item
            for node in nodes
            for item in ([node] if isinstance(node, str) else [node, *flatten_nodes(node["children"])])
        ]

    nodes = flatten_nodes(cards.parse_card(UNTRUSTED_CARD.split("---\n", 2)[2] + "*a " * 2000 + "b* " * 2000))
    elements, text = [n for n in nodes if isinstance(n, dict)], "".join(n for n in nodes if isinstance(n, str))
    assert {n["tag"] for n in elements} == {
        "h1",
        "p",
        "a",
        "em",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "code",
        "pre",
    }
    assert [n["href"] for n in elements if n["tag"] == "a"] == ["https://example.org/page"]
    assert text.count(MARKUP) == 3
    assert "a picture" in text


def test_read_card_ignores_symlink_outside_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    (directory / "config.json").touch()
    (directory / "README.md").symlink_to(write_lines(tmp_path / "private.txt", ["private"]))
    assert cards.read_card(directory, directory) == ""
    (directory / "README.md").unlink()
    (directory / "README.md").write_text(UNTRUSTED_CARD, "utf-8")
    assert cards.read_card(directory, directory).lstrip().startswith("# Title")


def test_served_model_overrides_bundled_name_and_rejects_duplicates(tmp_path):
    first, second = (
        shutil.copytree(get_bundled_directory("model_cards") / "forecast-sunspots", tmp_path / n / "ner-en")
        for n in "ab"
    )
    assert resolve_served_models([first])["ner-en"].entry.task == "forecasting"
    with pytest.raises(RnnhubError, match="Two models would be served as 'ner-en'"):
        resolve_served_models([first, second])


def test_serve_command_reports_errors_in_one_line(address):
    for arguments, message in {
        ("--port", address.rpartition(":")[2]): "Cannot listen",
        ("--host", ""): "host is empty",
        ("ner-em", "--port", 0): "Did you mean 'ner-en'?",
        ("--device", "abacus", "--port", 0): "Cannot use the device",
    }.items():
        result = run_cli("serve", *arguments)
        assert (result.status, result.err.count("\n")) == (1, 1)
        assert message in result.err
